import numpy as np
import pytest

from pi0_client.control.snapshot import FrameCopier

LAYOUTS = {
    "packed": lambda pixels: pixels,
    "channels first": lambda pixels: pixels.transpose(2, 0, 1),
    "reversed colours": lambda pixels: pixels[..., ::-1],
    "cropped": lambda pixels: pixels[:, 2:],
    "one row": lambda pixels: pixels[-1:],
    "floats": lambda pixels: pixels / 255,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_frame_is_copied_and_compared_however_it_lies_in_memory(layout):
    copier, pixels = FrameCopier(), np.random.default_rng(0).integers(0, 255, (20, 9, 3), np.uint8)
    lent, has_changed = copier.copy({"top": layout(pixels)})
    first = layout(pixels).copy()
    assert has_changed == {} and copier.copy({"top": layout(pixels)})[1] == {"top": False}
    for is_given_back in (False, True):
        pixels[-1, -1, -1] ^= 1
        frames, has_changed = copier.copy({"top": layout(pixels)})
        assert has_changed == {"top": True} and np.array_equal(frames["top"], layout(pixels))
        assert np.array_equal(lent["top"], first), is_given_back
        copier.give_back(frames)
    assert copier.copy({"top": layout(pixels).copy()})[1] == {"top": False}


@pytest.mark.parametrize("odd", [np.zeros((0, 4, 3)), np.float32(1)])
def test_what_is_no_frame_is_left_for_the_encoder_to_refuse(odd):
    copier = FrameCopier()
    assert [copier.copy({"top": odd})[0]["top"].shape for _ in range(2)] == [odd.shape] * 2
