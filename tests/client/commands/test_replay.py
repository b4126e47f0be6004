"""Recording on a robot and on a server, and replaying it, with the trained demo policy."""

import io
import json
from datetime import datetime

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap_protobuf.decoder import DecoderFactory
from PIL import Image
from websockets.sync.client import connect

from pi0_client import Controller, Credentials, PolicyClient
from pi0_client.commands import ctl
from pi0_client.recording.entries import Event, Tick
from pi0_client.recording.reader import Exchange, read_recording
from pi0_client.recording.recorder import Recorder
from pi0_demo.simulated_robot import SimulatedRobot
from pi0_server.access.access import Access
from pi0_server.access.tokens import Tokens
from testkit import reference
from testkit.waiting import wait_until
from tests.server.endpoints.test_openpi_port import pack

NAME = "left/arm $1$"


@pytest.fixture(scope="module")
def demo(make_policy):
    return make_policy(checkpoint="demo", tokenizer=None, config=None)


@pytest.fixture
def replay(capsys):
    def replay(*words):
        capsys.readouterr()
        status = ctl.main(["replay", *map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out or "null")

    return replay


def read(path, kind):
    return [entry for entry in read_recording(path) if isinstance(entry, kind)]


def drive(address, folder, **options):
    """What `step` returned, until a chunk has continued an earlier one."""
    robot, actions, chunks = SimulatedRobot(0), [], []
    options |= {"name": NAME, "record": folder, "on_chunk": lambda chunk, _: chunks.append(chunk)}
    with Controller(address, **options) as policy:

        def tick():
            actions.append(action := policy.step(robot.frames(), robot.joints(), robot.task))
            robot.hold() if action is None else robot.send(action)
            robot.wait_for_tick()
            return chunks and chunks[-1].continued_steps

        wait_until(tick)
        assert ctl.main(["hold", address, "--all"]) == ctl.main(["resume", address, "--all"]) == 0
        policy.reset()
    return actions


@pytest.mark.parametrize("jpeg_quality", [None, 80])
def test_a_robots_recording_replays_exactly(serve, demo, replay, tmp_path, jpeg_quality):
    with serve(demo, 0, Access(is_open_on_loopback=True)) as server:
        actions = drive(server.address, tmp_path, jpeg_quality=jpeg_quality)
        status, report = replay(server.address, tmp_path)
        assert status == 0 and report["largest_difference"] < 1e-4
        last = datetime.fromisoformat(report["chunks"][-1]["time"])
        for start in (last, last.time()):
            part = replay(server.address, tmp_path, "--robot", NAME, "--from", start.isoformat())[1]
            assert [c["time"] for c in part["chunks"]] == [report["chunks"][-1]["time"]]
        assert replay(server.address, tmp_path, "--robot", "another") == (1, None)
    kinds = [event["kind"] for event in report["events"] if event["kind"] != "dropped_chunk"]
    assert kinds == ["join", "hold", "resume", "reset"]
    assert [tick.action.tolist() for tick in read(tmp_path, Tick)] == [
        [] if action is None else action.tolist() for action in actions
    ]
    requests = [each.request.message for each in read(tmp_path, Exchange)]
    assert requests[-1].leftover.actions.rows
    assert requests[-1].frames[0].HasField("encoded" if jpeg_quality else "raw")


def test_a_server_records_other_clients_and_an_operator_replays_during_a_hold(
    serve, demo, replay, tmp_path
):
    robot, folder, token = SimulatedRobot(1), tmp_path / "recordings", "r" * 20
    (tmp_path / "robots").write_text(f"cell-2: {token}")
    (tmp_path / "robot").write_text(token)
    (tmp_path / "operator").write_text("o" * 20)
    access = Access(Tokens(tmp_path / "robots"), operators=Tokens(tmp_path / "operator"))
    as_operator = "--token-file", str(tmp_path / "operator")
    frames = robot.frames()
    large = {name: frame.repeat(3, 0).repeat(3, 1) for name, frame in frames.items()}
    with serve(demo, 0, access, Recorder(folder, 10, "server")) as server:
        with PolicyClient(server.address, credentials=Credentials(token=token)) as client:
            client.infer(frames, robot.joints(), robot.task)
        with connect(
            server.openpi_url, additional_headers={"Authorization": f"Api-Key {token}"}
        ) as s:
            s.recv()
            images = {
                name: np.float32(frame.transpose(2, 0, 1) / 255) for name, frame in large.items()
            }
            s.send(pack({"images": images, "state": robot.joints(), "prompt": robot.task}))
            assert isinstance(s.recv(), bytes)
        wait_until(lambda: len(read(folder, Exchange)) == 2)

        ctl.main(["hold", server.address, "--all", *as_operator])
        assert replay(server.address, folder, "--token-file", tmp_path / "robot") == (1, None)
        status, report = replay(server.address, folder, *as_operator)
    assert status == 0 and report["largest_difference"] < 1e-4
    assert [chunk["robot"] for chunk in report["chunks"]] == ["cell-2"] * 2

    # By what the file itself says of its schemas, with none of our code.
    (file,) = folder.iterdir()
    with file.open("rb") as stream:
        messages = make_reader(stream, decoder_factories=[DecoderFactory()]).iter_decoded_messages()
        images = [image for schema, _, _, image in messages if schema.name == "foxglove.RawImage"]
    for image, sent in zip(images, [*frames.values(), *large.values()], strict=True):
        pixels = np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3)
        assert image.encoding == "rgb8" and np.array_equal(pixels, sent)


def test_the_stored_sample_opens_draws_and_differs_on_another_checkpoint(
    serve, demo, make_policy, replay, tmp_path
):
    sample = reference.DATA / "recording_format_1.mcap"
    first, second = read(sample, Exchange)[:2]
    assert (first.request.source, first.request.message.prompt) == (
        (NAME, 50),
        SimulatedRobot(0).task,
    )
    assert second.request.message.leftover.delay_steps and second.response.chunk.timings.total_ms
    assert Image.open(io.BytesIO(first.request.message.frames[0].encoded)).format == "JPEG"
    assert [event.kind for event in read(sample, Event)] == ["join", "hold", "resume", "reset"]
    executed = next(tick.action for tick in read(sample, Tick) if len(tick.action))
    assert executed.tolist() == first.response.chunk.actions.values[:3]

    other = make_policy(checkpoint="demo", tokenizer=None, config=None, num_steps=1)
    with serve(other) as server:
        status, report = replay(server.address, sample, "--draw", tmp_path / "incident.svg")
    assert status == 0 and report["largest_difference"] > 1e-3
    assert report["fingerprint"] == other.fingerprint != demo.fingerprint
    picture = (tmp_path / "incident.svg").read_text()
    assert all(word in picture for word in ("planned", "replayed", "executed", "<image", NAME))
