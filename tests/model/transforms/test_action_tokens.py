"""Generations that are too long, and the action tokenizer that Physical Intelligence released."""

from dataclasses import replace

import numpy as np
import pytest

from pi0_model.errors import UndecodableError
from pi0_model.transforms.action_tokens import Detokenizer, load_action_tokenizer
from testkit import reference
from tests.conftest import REAL_FILES, needs_real_files

NAME = "lerobot_pi0_fast"


def test_a_long_generation_is_refused_or_cut_as_lerobot_cuts_it():
    pair = np.load(reference.DATA / NAME / "detok_long.npz")
    checkpoint = reference.open_reference(NAME, action_horizon=10, action_dim=6, raw_units=True)
    with pytest.raises(UndecodableError, match='"truncate_long_chunks": true'):
        checkpoint.transforms().decode(pair["generated"])
    cutting = replace(checkpoint, recipe=replace(checkpoint.recipe, truncate_long_chunks=True))
    chunk, zero_filled = cutting.transforms().decode(pair["generated"])
    np.testing.assert_allclose(chunk, pair["model_actions"], atol=1e-5)
    assert not zero_filled


@needs_real_files
@pytest.mark.parametrize(("horizon", "size"), [(10, 7), (50, 14), (15, 32)])
def test_the_released_tokenizer_gives_back_what_it_encoded(horizon, size):
    released = load_action_tokenizer(REAL_FILES / "fast-tokenizer-released")
    assert (released.scale, released.min_token) == (10, -354)
    checkpoint = reference.open_reference(
        NAME, action_horizon=horizon, action_dim=size, raw_units=True
    )
    text = replace(checkpoint.tokenizer, vocabulary=257_152)  # PaliGemma's
    detokenizer = Detokenizer(checkpoint.recipe, text, released)
    for seed in range(20):
        moves = np.random.default_rng(seed).normal(0, 0.2, (horizon, size))
        chunk = moves.cumsum(0).clip(-1, 1)
        # An orthonormal DCT-II, through the FFT of the mirrored chunk.
        spectrum = np.fft.fft(np.concatenate([chunk, chunk[::-1]]), axis=0)[:horizon]
        phases = np.exp(-0.5j * np.pi * np.arange(horizon) / horizon)[:, None]
        coefficients = (spectrum * phases).real / np.sqrt(2 * horizon)
        coefficients[0] /= np.sqrt(2)
        characters = map(chr, np.round(10 * coefficients).astype(int).ravel() + 354)
        ids = 257_152 - 1 - 128 - np.array(released.bpe.encode("".join(characters)).ids)
        generated = np.array([*text.encode("Action: ")[1:], *ids, text.encode("|")[-1]])
        error = detokenizer.decode(generated)[0] - chunk
        assert np.sqrt(np.mean(error**2)) <= 0.05, "the rounding of a coefficient"
