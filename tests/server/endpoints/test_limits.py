"""Limits that hold before a request is read, and files and variables as people save them."""

import json
import shutil

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pi0_client import PolicyClient, ServerUnavailable
from pi0_model.errors import ObservationError, SetupError
from pi0_proto import policy_pb2 as pb
from pi0_server.endpoints import service
from pi0_server.endpoints import stream as stream_module
from pi0_server.endpoints.limits import RateLimit, TooManyRequests, check_field_count
from pi0_server.settings import Settings
from testkit import reference, wire
from tests.conftest import EditableCheckpoint
from tests.model.recipe.test_recipe import places_in


def test_the_rate_limit_allows_a_burst_and_then_its_rate():
    limit, taken = RateLimit(10), 0
    for tick in range(3000):
        try:
            limit.take(100 + tick / 1000)
            taken += 1
        except TooManyRequests:
            pass
    assert taken == 10 + 29


def test_a_flood_gets_a_typed_error_and_leaves_other_streams_alone(held, case, monkeypatch):
    monkeypatch.setattr(stream_module, "MAX_REQUESTS_PER_SECOND", 1.001)
    with wire.open_stream(held.address) as flood, wire.open_stream(held.address) as other:
        for number in range(200):
            flood.send(pb.InferRequest(request_id=number))
        codes = [next(flood.responses).error.code for _ in range(200)]
        assert case.error(wire.actions_of(other.ask(wire.request_for(case)))) < 1e-4
    refused = codes.count(pb.ERROR_CODE_TOO_MANY_REQUESTS)
    assert refused == wire.metric(held, 'pi0_refusals_total{cause="rate"}') > 100


def test_millions_of_empty_frames_are_refused_unparsed(server, case):
    with wire.open_stream(server.address) as stream:
        assert "over 4096 fields" in stream.ask(b"\x12\x00" * 10**7).error.message
        wire.actions_of(stream.ask(wire.request_for(case)))


@given(st.binary(max_size=40), st.integers(0, 2**64 - 1), st.lists(st.binary(max_size=300)))
def test_the_field_count_follows_any_request(junk, number, images):
    frames = [pb.Frame(encoded=image) for image in images]
    message = pb.InferRequest(request_id=number, frames=frames, deadline_ms=1).SerializeToString()
    check_field_count(message + junk)
    with pytest.raises(ObservationError):
        check_field_count(message + b"\x12\x00" * 5000)


@settings(max_examples=80)
@given(
    st.sampled_from(
        [
            ("openpi_pi05_droid", "params/_METADATA"),
            ("openpi_pi05_droid", "assets/droid/norm_stats.json"),
            ("openpi_pi05_droid_pytorch", "config.json"),
            ("lerobot_pi0_lora", "adapter_config.json"),
            ("lerobot_pi0_fast", "config.json"),
            ("lerobot_pi0_fast", "action_tokenizer/processor_config.json"),
        ]
    ),
    st.sampled_from([None, True, -1, 0, 10**30, 0.5, "", "x", "\0", [], [None], {}, {"(": 1}]),
    st.data(),
)
def test_no_value_in_another_side_file_causes_a_crash(tmp_path_factory, place, value, data):
    name, file = place
    copy = EditableCheckpoint(name, tmp_path_factory.mktemp("side") / "copy")
    extras = {"action_tokenizer": None}
    if name == "lerobot_pi0_lora":
        extras["base_checkpoint"] = str(reference.checkpoint("lerobot_pi0"))
    shutil.copytree(reference.ACTION_TOKENIZER, copy.folder / "action_tokenizer")
    with copy.json(file) as document:
        places = list(places_in(document))
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        container[key] = value
    try:
        assert copy.open(**extras).transforms().recipe.policy == reference.about(name)["policy"]
    except SetupError as error:
        assert "\n" not in str(error)
    shutil.rmtree(copy.folder)


def test_an_environment_file_from_windows_gives_the_same_settings(monkeypatch):
    values = {
        "CHECKPOINT": "runs/a", "RECIPE": "recipe.json", "TOKEN_FILE": "tokens", "PORT": "7",
        "DTYPE": "float32", "FP8": "false", "RTC": "off", "CONFIG": "", "OPENPI_PORT": "",
    }  # fmt: skip
    found = []
    for ending in ("", "\r"):
        for name, value in values.items():
            monkeypatch.setenv(f"PI0_{name}", value + ending)
        found.append(json.loads(Settings().model_dump_json()))
    assert found[0] == found[1]


def test_a_full_server_ends_its_longest_idle_stream_for_a_newcomer(
    serve, policy, case, monkeypatch
):
    monkeypatch.setattr(service, "MAX_STREAMS", 2)

    def is_served(client):
        try:
            return len(client.infer(case.images, case.state, case.prompt).actions) > 0
        except ServerUnavailable:
            return False

    with (
        serve(policy) as server,
        wire.open_stream(server.address) as forgotten,
        wire.open_stream(server.address) as recent,
        PolicyClient(server.address) as newcomer,
    ):
        for stream in (forgotten, recent):
            stream.ask(wire.request_for(case))
        assert not is_served(newcomer)
        monkeypatch.setattr(service, "IDLE_SECONDS", 0)
        assert is_served(newcomer)  # at its second try
        with pytest.raises(grpc.RpcError, match="needed its place"):
            forgotten.answer()
        assert recent.ask(wire.request_for(case)).HasField("chunk")
