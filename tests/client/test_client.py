"""PolicyClient and its asyncio twin, against a real server."""

import asyncio
import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from pi0_client import (
    AsyncPolicyClient,
    InvalidObservation,
    Observation,
    PolicyClient,
    PolicyError,
    PolicyTimeout,
    ServerUnavailable,
)
from pi0_client.frames import resize
from testkit import reference, wire
from testkit.waiting import wait_until


@pytest.fixture
def client(server):
    with PolicyClient(server.address) as connected:
        yield connected


def each_frame(case, change):
    return case.observation | {"images": {key: change(frame) for key, frame in case.images.items()}}


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(Image.fromarray, id="PIL"),
        pytest.param(lambda f: Image.fromarray(f).convert("RGBA"), id="RGBA"),
        pytest.param(lambda f: f.transpose(2, 0, 1).copy(), id="channels first"),
        pytest.param(lambda f: f / 255, id="float64 in 0..1"),
        pytest.param(lambda f: torch.tensor(f).permute(2, 0, 1) / 255, id="LeRobot's tensors"),
        pytest.param(np.asfortranarray, id="not contiguous"),
        pytest.param(np.ndarray.tolist, id="lists"),
    ],
)
def test_frames_as_people_send_them(client, case, form):
    observation = each_frame(case, form) | {"state": case.state.tolist()}
    assert case.error(client.infer(**observation, noise=case.noise).actions) < 1e-4


def test_bgr_and_jpeg(server, client, case):
    flipped = each_frame(case, lambda frame: frame[..., ::-1]) | {"noise": case.noise}
    assert case.error(client.infer(**flipped).actions) > 1e-2
    assert case.error(client.infer(**flipped, bgr=True).actions) < 1e-4
    with PolicyClient(server.address, bgr=True, jpeg_quality=95) as lossy:
        assert 1e-4 < case.error(lossy.infer(**flipped).actions) < 2e-2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": {"cam_high": np.full((8, 8, 3), 200.0)}}, r"float64 in 200\.\.200.*0\.\.1"),
        ({"images": {"cam_high": np.full((8, 8, 3), -0.5)}}, r"in -0\.5"),
        ({"images": {"cam_high": np.full((8, 8, 3), np.nan)}}, "in nan"),
        ({"images": {"cam_high": np.zeros((8, 8, 3), np.uint16)}}, "uint16"),
        ({"images": {"cam_high": np.zeros((8, 8), np.uint8)}}, r"shape \(8, 8\)"),
        ({"images": {"cam_high": None}}, "'cam_high' must be an array.*NoneType"),
        ({"images": [np.zeros((8, 8, 3), np.uint8)]}, "dict from camera names"),
        ({"images": {"top": np.zeros((8, 8, 3), np.uint8)}}, r"\['top'\].*cam_high.*cam_left"),
        ({"state": [np.nan] * 14}, "not finite"),
        ({"state": [1e300] * 14}, "not finite"),
        ({"state": np.zeros(6)}, "6 values, expected 14"),
        ({"state": np.zeros((2, 7))}, "one vector"),
        ({"state": {"elbow": 1}}, "does not give each joint a name|lacks"),
        ({"leftover": np.zeros(14)}, r"not \(steps, action_dim\)"),
        ({"leftover": np.zeros((2, 14)), "delay_steps": 3}, "leftover's 2 rows"),
        ({"prompt": None}, "must be a str"),
        ({"prompt": "\ud800"}, "not text"),
        ({"seed": -1}, "seed"),
        ({"seed": 1, "noise": np.zeros((50, 32))}, "not both"),
    ],
)
def test_a_bad_observation_is_refused_and_the_client_lives(client, case, change, cause):
    with pytest.raises(InvalidObservation, match=cause):
        client.infer(**case.observation | change)
    assert case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4


def test_a_seed_repeats_a_chunk_and_no_seed_does_not(client, case):
    a, b, c, d, e = (
        client.infer(**case.observation, seed=s).actions for s in (0, 0, 1, None, None)
    )
    assert (a == b).all() and (a != c).any() and (d != e).any()


def test_cameras_go_by_their_renamed_model_or_short_names(serve, make_policy):
    case = reference.cases("lerobot_pi05")["all_cameras"]
    front, wrist = case.images.values()
    with serve(make_policy("lerobot_pi05", reference.AS_UPSTREAM)) as server:
        with PolicyClient(server.address) as client:
            for images in (
                {"wrist": wrist, "front": front},
                {"observation.images.image": front, "image2": wrist},
            ):
                chunk = client.infer(images, case.state, case.prompt, noise=case.noise)
                assert case.error(chunk.actions) < 1e-4
            described = client.describe()
        with PolicyClient(server.address) as client:
            masked = client.infer({"wrist": wrist}, case.state, case.prompt).masked_cameras
    assert masked == ("observation.images.front", "observation.images.empty_camera_0")
    assert [camera.use for camera in described.cameras] == ["optional", "optional", "empty"]
    assert (described.policy, described.state_dim, described.action_dim) == ("pi05", 8, 7)
    assert (described.n_action_steps, described.max_prompt_tokens) == (10, 200)
    assert described.fingerprint == chunk.fingerprint


def test_an_evaluation_with_a_masked_camera_is_logged_once(client, case, caplog):
    two_cameras = dict(list(case.images.items())[:2])
    client.infer_many([Observation(two_cameras, case.state, case.prompt)] * 4)
    assert caplog.text.count("serving without the cameras") == 1


def test_required_and_ignored_cameras(serve, make_policy, case):
    high, left, right = case.images
    cameras = [{"key": high, "use": "required"}, {"key": left}, {"key": right}]
    recipe = reference.AS_UPSTREAM | {"cameras": [*cameras, {"key": "cam_low", "use": "ignored"}]}
    with serve(make_policy(recipe=recipe)) as server, PolicyClient(server.address) as client:
        with pytest.raises(InvalidObservation, match="required camera"):
            client.infer({left: case.images[left]}, case.state, case.prompt)
        images = case.images | {"cam_low": case.images[left]}
        assert (
            case.error(client.infer(images, case.state, case.prompt, noise=case.noise).actions)
            < 1e-4
        )


@given(st.integers(20, 700), st.integers(20, 700))
@example(116, 100)
@example(224, 100)
def test_resizing_is_torchs_bilinear(height, width):
    frame = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    ratio = max(width / 224, height / 224)
    expected = torch.nn.functional.interpolate(
        torch.tensor(frame).permute(2, 0, 1)[None].double(),
        (int(height / ratio), int(width / ratio)),
        mode="bilinear",
    )
    np.testing.assert_allclose(resize(frame, 224), expected[0].permute(1, 2, 0), atol=1e-3)


@pytest.mark.parametrize("rule", ["bilinear", "pillow_bilinear"])
def test_channels_first_resize_to_the_same_pixels(rule):
    planes = np.random.default_rng(0).integers(0, 256, (3, 300, 400), np.uint8)
    frame = planes.transpose(1, 2, 0)
    np.testing.assert_array_equal(resize(frame, 224, rule), resize(frame.copy(), 224, rule))


def test_a_frame_that_fits_to_223_is_not_resized_twice(server, client, case):
    tall = dataclasses.replace(
        case,
        images={
            "cam_high": np.pad(case.images["observation.images.cam_high"], ((0, 1), (0, 0), (0, 0)))
        },
    )
    assert resize(tall.images["cam_high"], 224).shape[0] == 223
    with wire.open_stream(server.address) as stream:
        expected = wire.actions_of(stream.ask(wire.request_for(tall)))
    actions = client.infer(**tall.observation, noise=tall.noise).actions
    assert reference.relative_error(actions, expected) < reference.ROUNDED_FRAME_TOLERANCE


def test_a_late_chunk_is_never_taken_for_the_next_one(held, case):
    with PolicyClient(held.address) as client:
        client.describe()
        held.engine.gate.clear()
        with pytest.raises(PolicyTimeout):
            client.infer(**case.observation, seed=1, timeout=0.2)
        held.engine.gate.set()
        assert case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4


def test_closing_ends_a_waiting_call(held, case):
    held.engine.gate.clear()
    with ThreadPoolExecutor() as threads, PolicyClient(held.address) as client:
        waiting = threads.submit(client.infer, **case.observation)
        wait_until(lambda: held.engine.batches)
        client.close()
        for call in (waiting.result, client.describe):
            with pytest.raises(PolicyError, match="closed"):
                call()


def test_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with PolicyClient(address, timeout=0.3) as client:
            with pytest.raises(ServerUnavailable, match=address):
                client.describe()


def test_it_reconnects_after_a_restart(serve, policy, case):
    with serve(policy) as server:
        client = PolicyClient(server.address)
        client.infer(**case.observation)
    with client, serve(policy, port=int(server.address.split(":")[1])):
        assert case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4


def test_a_camera_that_fails_is_missed_on_the_next_connection_too(serve, policy, case):
    with serve(policy) as server:
        client = PolicyClient(server.address)
        client.infer(**case.observation)
    fewer = dict(list(case.images.items())[:2])
    with client, serve(policy, port=int(server.address.split(":")[1])):
        with pytest.raises(InvalidObservation, match=r"cam_right_wrist.*missing now"):
            client.infer(fewer, case.state, case.prompt)


def test_asyncio_calls_that_end_before_their_turn_are_never_sent(held, case):
    async def robot():
        async with AsyncPolicyClient(held.address) as client:
            held.engine.gate.clear()
            calls = [asyncio.create_task(client.infer(**case.observation)) for _ in range(40)]
            await asyncio.to_thread(wait_until, lambda: held.engine.batches)
            with pytest.raises(PolicyTimeout, match="an earlier call"):
                await asyncio.wait_for(client.infer(**case.observation, timeout=0.05), 20)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            held.engine.gate.set()
            return await client.infer(**case.observation, noise=case.noise)

    assert case.error(asyncio.run(robot()).actions) < 1e-4
    assert held.engine.batches == [1, 1]


def test_asyncio(server, case):
    async def robot():
        async with AsyncPolicyClient(server.address) as client:
            assert (await client.describe()).policy == "pi0"
            with pytest.raises(InvalidObservation):
                await client.infer(case.images, [0], case.prompt)
            calls = [client.infer(**case.observation, noise=case.noise) for _ in range(3)]
            chunks = await asyncio.gather(*calls)
        with pytest.raises(PolicyError, match="closed"):
            await client.describe()
        return chunks

    assert all(case.error(chunk.actions) < 1e-4 for chunk in asyncio.run(robot()))
