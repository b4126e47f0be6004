"""The websocket endpoint, with openpi's own client and with hand-made messages."""

import contextlib
import json
import pickle
import re
import subprocess
import threading
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from pi0_client import InvalidObservation
from pi0_model.errors import ObservationError
from pi0_server.endpoints.openpi_messages import read_observation, replies_to_reset
from pi0_server.policies.inputs import Incoming, is_quick, read_request
from testkit import reference, wire
from testkit.server_process import http_get
from testkit.waiting import wait_until
from tests.client.test_install import CLIENT_PYTHON
from tests.conftest import HeldEngine

ALOHA, DROID, LIBERO = reference.OPENPI[:3]


def as_map(value):
    if isinstance(value, np.ndarray):
        return {
            b"__ndarray__": True,
            b"data": value.tobytes(),
            b"dtype": value.dtype.str,
            b"shape": value.shape,
        }
    return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}


def pack(observation):
    return msgpack.packb(observation, default=as_map)


def observation_for(name, case="basic"):
    """As that robot's example program lays it out."""
    entry = next(entry for entry in reference.about(name)["cases"] if entry["name"] == case)
    frames = reference.cases(name)[case].images
    if name == ALOHA:
        frames = {"images": {key: frame.transpose(2, 0, 1) for key, frame in frames.items()}}
    return {
        **frames,
        **{k: np.array(v) for k, v in entry["state"].items()},
        "prompt": entry["prompt"],
    }


class Robot:
    def __init__(self, socket):
        self.socket, self.metadata = socket, msgpack.unpackb(socket.recv(60))

    def reply(self):
        reply = self.socket.recv(60)
        if isinstance(reply, str):
            return reply
        array = msgpack.unpackb(reply)["actions"]
        return np.frombuffer(array[b"data"], array[b"dtype"]).reshape(array[b"shape"])

    def ask(self, message):
        self.socket.send(pack(message) if isinstance(message, dict) else message)
        return self.reply()


@contextlib.contextmanager
def robot_of(server):
    with connect(server.openpi_url, max_size=None) as socket:
        yield Robot(socket)


class FixedNoise(HeldEngine):
    """The protocol cannot carry noise."""

    def run(self, items):
        return super().run([replace(item, noise=self.noise) for item in items])


@pytest.fixture(scope="module")
def servers(make_policy, serve):
    with contextlib.ExitStack() as stack:
        running = {}
        for name in (ALOHA, DROID, LIBERO):
            policy = make_policy(name, reference.AS_UPSTREAM, max_batch=4)
            engine = FixedNoise(policy.engine)
            engine.noise = reference.cases(name)["basic"].noise
            running[name] = stack.enter_context(serve(replace(policy, engine=engine)))
            running[name].engine = engine
        yield running


def run_openpi_client(script, *arguments, message=b""):
    command = [CLIENT_PYTHON, "-c", script, *arguments]
    result = subprocess.run(command, input=message, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode()
    return json.loads(result.stdout)


BROKER = """
import json, sys
from openpi_client import action_chunk_broker, msgpack_numpy, websocket_client_policy

observation, horizon = msgpack_numpy.unpackb(sys.stdin.buffer.read()), int(sys.argv[2])
client = websocket_client_policy.WebsocketClientPolicy(sys.argv[1])
try:
    client.infer({**observation, "prompt": 7})
except RuntimeError as error:
    refusal = str(error)
broker = action_chunk_broker.ActionChunkBroker(client, horizon)
actions = [broker.infer(observation)["actions"].tolist() for _ in range(2 * horizon)]
print(json.dumps([client.get_server_metadata(), refusal, actions]))
"""


@pytest.mark.parametrize("name", [ALOHA, DROID, LIBERO])
def test_openpis_own_client_gets_openpis_actions(servers, name):
    server, case = servers[name], reference.cases(name)["resize"]
    horizon, usual, server.engine.noise = len(case.noise), server.engine.noise, case.noise
    message = pack(observation_for(name, "resize"))
    metadata, refusal, actions = run_openpi_client(
        BROKER, server.openpi_url, str(horizon), message=message
    )
    server.engine.noise = usual
    assert metadata == ({"reset_pose": [0, -1.5, 1.5, 0, 0, 0]} if name == ALOHA else {})
    assert refusal.endswith("the prompt must be text, not int")
    assert max(map(case.error, np.split(np.array(actions), 2))) < 1e-4


EXTERIOR, JOINTS = "observation/exterior_image_1_left", "observation/joint_position"
GRIPPER = "observation/gripper_position"


@pytest.mark.parametrize(
    "vary",
    [
        lambda o: {EXTERIOR: o[EXTERIOR].transpose(2, 0, 1)},
        lambda o: {EXTERIOR: o[EXTERIOR].astype(np.float32) / 255},
        lambda o: {JOINTS: o[JOINTS].tolist(), GRIPPER: np.float32(o[GRIPPER][0])},
        lambda o: {JOINTS: o[JOINTS].astype(">f4"), GRIPPER: np.array(o[GRIPPER][0])},
        lambda o: {"prompt": o["prompt"].encode()},
        lambda o: {"prompt": np.array(o["prompt"])},
        lambda o: {"observation/exterior_image_2_left": o[EXTERIOR], 7: np.ones(2, complex)},
    ],
)
def test_other_layouts_give_the_same_actions(servers, vary):
    observation = observation_for(DROID)
    with robot_of(servers[DROID]) as robot:
        actions = robot.ask(observation | vary(observation))
    assert actions.dtype == np.float64 and reference.cases(DROID)["basic"].error(actions) < 1e-4


def without(key):
    return lambda observation: {k: v for k, v in observation.items() if k != key}


def huge_frame(observation):
    return observation | {EXTERIOR: np.zeros((4097, 4097, 3), np.uint8)}


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (DROID, without("prompt"), "no 'prompt'"),
        (DROID, lambda o: {"obs": o}, f"it has the keys 'obs' .holding .*'{JOINTS}'"),
        (DROID, lambda o: o | {"prev_action_chunk": [[0.0] * 8] * 15}, "cannot steer"),
        (DROID, lambda o: o | {"inference_delay": 0}, "'inference_delay'.*Controller"),
        (DROID, without(EXTERIOR), "required camera"),
        (DROID, without(GRIPPER), f"no '{GRIPPER}'"),
        (DROID, lambda o: o | {JOINTS: np.zeros(6), GRIPPER: np.zeros(2)}, r"expected \(7,\)"),
        (DROID, lambda o: o | {JOINTS: np.full(7, np.nan)}, "not finite"),
        (DROID, lambda o: o | {EXTERIOR: o[EXTERIOR].astype(float)}, "floats in 0..1"),
        (DROID, lambda o: o | {EXTERIOR: o[EXTERIOR][..., 0]}, "expected .height, width, 3"),
        (DROID, lambda o: o | {JOINTS: as_map(o[JOINTS]) | {b"dtype": "|O"}}, "array of numbers"),
        (DROID, lambda o: o | {"history": [[]] * 2000}, "lists and maps"),
        (DROID, huge_frame, "the limit is"),
        (DROID, lambda o: "text", "no binary msgpack"),
        (DROID, lambda o: pack(o)[:-9], "no binary msgpack"),
        (DROID, pickle.dumps, "no binary msgpack"),
        (ALOHA, lambda o: o | {"images": {"cam_top": o["images"]["cam_high"]}}, "unknown camera"),
        (
            ALOHA,
            lambda o: (
                o
                | {
                    "images": without("cam_left_wrist")(o["images"]),
                    "left": o["images"]["cam_high"],
                }
            ),
            "unknown camera 'left'",
        ),
        (
            ALOHA,
            lambda o: (
                o
                | {
                    "images": without("cam_left_wrist")(o["images"]),
                    "more": {"a": [np.ones((2, 2))]},
                }
            ),
            "unknown camera 'more'",
        ),
    ],
)
def test_a_bad_observation_gets_its_cause_and_the_connection_lives(servers, name, spoil, cause):
    server, refusals = servers[name], 'pi0_requests_total{outcome="invalid_observation"}'
    before = wire.metric(server, refusals)
    with robot_of(server) as robot:
        refusal = robot.ask(spoil(observation_for(name)))
        assert re.search(cause, refusal) and "Traceback" not in refusal
        assert reference.cases(name)["basic"].error(robot.ask(observation_for(name))) < 1e-4
    assert wire.metric(server, refusals) == before + 1


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-9, 2**63)
    | st.floats()
    | st.text(max_size=4)
    | st.binary(max_size=9)
    | st.sampled_from(["<f8", "<f1", "|u1", "<U2", "|S0", "|b1"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [b"__ndarray__", b"__npgeneric__", b"data", b"dtype", b"shape", "cam_high", 1]
            ),
            inner,
        )
        | st.builds(
            lambda key, value: as_map(np.ones(8)) | {key: value},
            st.sampled_from([b"data", b"dtype", b"shape"]),
            inner,
        )
    ),
    max_leaves=6,
)
TRANSFORMS = reference.open_reference(ALOHA).transforms()


@given(st.sampled_from(["state", "prompt", "images", "cam_high", "other"]), VALUES)
def test_no_message_causes_anything_but_a_refusal(key, value):
    observation = {"state": np.zeros(14), "prompt": "go", "cam_high": np.zeros((4, 5, 3), np.uint8)}
    message = pack(observation | {key: value})
    assert replies_to_reset(message) is None
    try:
        incoming = read_observation(message, TRANSFORMS)
        is_quick(incoming, 224)
        assert read_request(incoming, TRANSFORMS, (), False).cameras
    except (ObservationError, InvalidObservation) as error:
        assert str(error)


def test_robots_of_both_protocols_share_a_batch_while_healthz_answers(servers):
    server, case = servers[LIBERO], reference.cases(LIBERO)["basic"]
    engine, message = server.engine, pack(observation_for(LIBERO))
    dispatcher = server._service.available_pipeline().dispatcher
    with contextlib.ExitStack() as stack:
        first, *others = (stack.enter_context(robot_of(server)) for _ in range(3))
        stream = stack.enter_context(wire.open_stream(server.address))
        engine.gate.clear()
        engine.batches.clear()
        engine.cost_by_batch = lambda size: 1.0
        first.socket.send(message)
        wait_until(lambda: engine.batches)
        for robot in others:
            robot.socket.send(message)
        stream.send(wire.request_for(case))
        wait_until(lambda: len(dispatcher._scheduler) == 3)
        assert http_get(server.openpi_url.replace("ws", "http") + "/healthz") == (200, "OK\n")
        engine.gate.set()
        replies = [robot.reply() for robot in (first, *others)]
        assert max(map(case.error, [*replies, wire.actions_of(next(stream.responses))])) < 1e-4
    assert engine.batches == [1, 3]


def test_replies_keep_the_order_of_requests_that_were_sent_at_once(servers):
    with robot_of(servers[LIBERO]) as robot:
        for message in [pack(observation_for(LIBERO))] * 3 + [b"?"]:
            robot.socket.send(message)
        assert [isinstance(robot.reply(), str) for _ in range(4)] == [False, False, False, True]


def test_a_robot_that_comes_early_waits_and_one_that_stays_is_told_of_the_end(serve, policy):
    loaded = threading.Event()
    with contextlib.ExitStack() as stack:
        with serve(lambda: loaded.wait(60) and policy) as server:
            socket = stack.enter_context(connect(server.openpi_url))
            assert http_get(server.openpi_url.replace("ws", "http") + "/healthz")[0] == 503
            loaded.set()
            assert Robot(socket).metadata == {}
        with pytest.raises(ConnectionClosed):
            socket.recv(60)


def test_resets_get_what_their_senders_expect(servers):
    case, observation = reference.cases(DROID)["basic"], observation_for(DROID)
    with robot_of(servers[DROID]) as robot:
        assert robot.ask({"endpoint": "reset", "session_id": "a"}) == "reset successful"
        robot.socket.send(pack({"reset": True}))  # any reply would be taken for the next chunk
        assert case.error(robot.ask(observation | {"endpoint": "infer"})) < 1e-4
        assert case.error(robot.ask(observation | {"reset": True})) < 1e-4


@pytest.mark.parametrize("name", [ALOHA, "lerobot_pi0"])  # one for each resize rule
def test_frames_reach_the_model_as_they_do_over_grpc(name):
    transforms, case = reference.open_reference(name).transforms(), reference.cases(name)["resize"]
    for shape in ((224, 224, 3), (480, 640, 3), (1080, 1920, 3)):
        frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        request = wire.request_for(replace(case, images={"cam_high": frame}))
        expected = read_request(Incoming(request), transforms, (), False).model_input.images[0]
        for sent in (frame, frame.transpose(2, 0, 1)):
            message = pack({"cam_high": sent, "state": case.state, "prompt": case.prompt})
            observation = read_request(read_observation(message, transforms), transforms, (), True)
            np.testing.assert_array_equal(observation.model_input.images[0].pixels, expected.pixels)


def test_a_message_may_come_in_fragments_but_not_past_the_limit(servers):
    message = pack(observation_for(DROID) | {"padding": bytes(3 * 2**20)})
    with robot_of(servers[DROID]) as robot:
        fragments = (message[at : at + 10**5] for at in range(0, len(message), 10**5))
        assert reference.cases(DROID)["basic"].error(robot.ask(fragments)) < 1e-4
        with pytest.raises(ConnectionClosed, match="1009"):
            robot.ask(bytes(2**27 + 1))


def test_a_web_page_cannot_connect(servers):
    with pytest.raises(InvalidStatus, match="403"):
        connect(servers[DROID].openpi_url, origin="https://page.invalid")
