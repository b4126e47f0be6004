"""Upstream's own outputs, through a real server and client, and at the stages in between."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

from pi0_client import PolicyClient
from pi0_model.sampling.flow import Sampler
from pi0_model.transforms import Transforms
from testkit import reference, wire


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "compile"),
    [
        *itertools.product(reference.NAMES, (False, True)),
        *((name, False) for name in ("lerobot_pi0_lora", *reference.OPENPI)),
    ],
)
def test_every_case_through_a_server(serve, make_policy, name, compile, dtype):
    cases = reference.cases(name).values()
    for steps in {case.num_steps for case in cases}:
        policy = make_policy(
            name, reference.AS_UPSTREAM, compile=compile, dtype=dtype, num_steps=steps
        )
        assert policy.engine.plan.compiled == compile
        with serve(policy) as server:
            for case in (case for case in cases if case.num_steps == steps):
                tolerance = reference.TOLERANCE[dtype]
                with wire.open_stream(server.address) as stream:
                    actions = wire.actions_of(stream.ask(wire.request_for(case)))
                assert case.error(actions) < tolerance, f"{case.name}, resized by the server"

                rounds = policy.transforms.recipe.image_resize == "bilinear"
                if rounds and any(max(frame.shape) > 224 for frame in case.images.values()):
                    tolerance = max(tolerance, reference.ROUNDED_FRAME_TOLERANCE)
                with PolicyClient(server.address) as client:
                    chunk = client.infer(**case.observation, noise=case.noise)
                assert chunk.actions.dtype == np.float32
                assert case.error(chunk.actions) < tolerance, case.name


@pytest.mark.parametrize("tokenizer", ["tokenizer.model", "hf/tokenizer.json"])
@pytest.mark.parametrize("name", [*reference.NAMES, *reference.OPENPI[:4]])
def test_tokens_state_and_pixels(editable, name, tokenizer):
    checkpoint = editable(name).open(tokenizer=str(reference.DATA / "tokenizer" / tokenizer))
    recipe = dataclasses.replace(checkpoint.recipe, **reference.AS_UPSTREAM)
    transforms = Transforms(recipe, checkpoint.sizes, checkpoint.tokenizer)
    for case in reference.cases(name).values():
        item = case.prepare(transforms)
        assert item.tokens.tolist() == case.expected["tokens"].tolist()
        if recipe.policy == "pi0":
            np.testing.assert_array_equal(item.state, case.expected["model_state"].astype("f4"))
        if case.name not in ("all_cameras", "basic", "resize"):  # these record their pixels
            continue
        for image, rows in zip(item.images, case.expected["pixel_rows"], strict=False):
            canvas = np.full(image.canvas_shape, np.nan, np.float32)
            image.paint(canvas)
            ours = canvas[[0, 56, 112, 168, 223]] / 127.5 - 1
            np.testing.assert_allclose(ours, rows, rtol=2**-11, atol=1e-4)  # stored as float16


@pytest.mark.parametrize("name", reference.NAMES)
def test_rope_is_rounded_if_it_was_in_training(editable, name):
    checkpoint = editable(name).open()
    case = reference.cases(name)["all_cameras"]
    item = case.prepare(Transforms(checkpoint.recipe, checkpoint.sizes, checkpoint.tokenizer))
    model, _ = checkpoint.load_model(torch.device("cpu"), torch.float32)
    trained_in_float32 = name == "lerobot_pi05_relative"
    expected = case.expected["model_actions" + ("" if trained_in_float32 else "_bf16_inv_freq")]
    actions = Sampler(model, checkpoint.recipe).sample(item)
    assert reference.relative_error(actions[:, : expected.shape[1]], expected) < 1e-5
