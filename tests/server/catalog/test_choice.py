"""Which policy and checkpoint a client gets, over real sockets."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import quote

import grpc
import pytest
from websockets import ConnectionClosed
from websockets.sync.client import connect

from pi0_client.recording.reader import Exchange, read_recording
from pi0_client.recording.recorder import Recorder
from pi0_model.transforms.action_tokens import UNUSED
from pi0_proto import policy_pb2 as pb
from pi0_server.catalog.catalog import is_in_share
from pi0_server.policies.policy import Policy
from testkit import reference, wire
from testkit.modelled import ModelledLoader
from testkit.policies_file import loaded, with_canary
from testkit.waiting import wait_until
from tests.server.endpoints.test_openpi_port import Robot, observation_for

MIXED = ("lerobot_pi0", "lerobot_pi05", "lerobot_pi0_lora", *reference.OPENPI[:2], *reference.FAST)
LEROBOT_FAST, OPENPI_FAST = reference.FAST
RECIPES = {
    LEROBOT_FAST: {"zero_fill_short_chunks": True},
    OPENPI_FAST: {"max_decoding_steps": 24},  # as many as its reference has
}
ODD_NAME = 'plié "à" 100%/{x}\\'


def asking(case, **choice):
    request = wire.request_for(case)
    request.choice.MergeFrom(pb.Choice(**choice))
    return request


def refusal(call):
    with pytest.raises(grpc.RpcError) as error:
        call()
    return error.value.code(), error.value.details()


def test_each_policy_of_a_mixed_file_gives_its_reference_actions_under_load(
    serve, policies, monkeypatch
):
    """openpi's π0-FAST has random weights, whose tokens spell no actions. It compares those."""
    generated = []

    def write(policy, chunk, observation, output, write=Policy.write):
        recipe = policy.transforms.recipe
        if recipe.policy == "pi0_fast" and not recipe.zero_fill_short_chunks:
            generated.append(output[output != UNUSED].tolist())
        else:
            write(policy, chunk, observation, output)

    monkeypatch.setattr(Policy, "write", write)
    for name in MIXED:
        recipe = reference.AS_UPSTREAM | RECIPES.get(name, {})
        policies.path.with_name(f"{name}.json").write_text(json.dumps(recipe))
    cases = {name: next(iter(reference.cases(name).values())) for name in MIXED}
    entries = {
        name: {"checkpoint": reference.checkpoint(name), "recipe": f"{name}.json", "max_batch": 2}
        | reference.extras(name)
        | {"num_steps": case.num_steps}
        for name, case in cases.items()
    }
    with serve(policies=policies.write(**entries)) as server:

        def robot(name):
            with wire.open_stream(server.address) as stream:
                return [stream.ask(asking(cases[name], policy=name)) for _ in range(2)]

        with ThreadPoolExecutor(2 * len(MIXED)) as threads:
            answers = list(threads.map(robot, 2 * MIXED))
        for name, responses in zip(2 * MIXED, answers, strict=True):
            for response in responses:
                assert response.chunk.policy_name == name
                if name != OPENPI_FAST:
                    assert cases[name].error(wire.actions_of(response)) < 1e-4, name
        assert generated == [cases[OPENPI_FAST].ids] * 4
        for name in reference.OPENPI[:2]:
            with connect(f"{server.openpi_url}/{name}") as socket:
                actions = Robot(socket).ask(observation_for(name))  # from the server's own noise
                assert actions.shape == cases[name].expected["actions"].shape


def test_an_unknown_name_or_none_is_refused_with_the_list(serve, policies, case):
    policies.write(fold="f1", **{ODD_NAME: "p1"})
    with serve(policies=policies.path, loader=ModelledLoader("zero")) as server:
        for name, problem in (("", "no policy was named"), ("Fold", "it has no policy 'Fold'")):
            details = f"{problem}; choose one of 'fold', {ODD_NAME!r}"
            expected = grpc.StatusCode.NOT_FOUND, details
            assert refusal(partial(wire.describe, server.address, policy=name)) == expected
            with wire.open_stream(server.address) as stream:
                assert refusal(partial(stream.ask, asking(case, policy=name))) == expected
            with connect(f"{server.openpi_url}/{name}") as socket:
                with pytest.raises(ConnectionClosed) as closed:
                    socket.recv(60)
                assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (1008, details)
        assert wire.metric(server, 'pi0_refusals_total{cause="policy"}') == 6
        assert wire.describe(server.address, policy=ODD_NAME).fingerprint == "p1"
        with connect(f"{server.openpi_url}/{quote(ODD_NAME)}") as socket:
            assert Robot(socket).metadata == {}
        assert (ODD_NAME, "p1", "current") in loaded(server.metrics_url)


def test_a_long_list_of_names_still_fits_each_refusal(serve, policies):
    policies.write(**{f"{number:02}{'折' * 62}": "same" for number in range(64)})
    loader = ModelledLoader("zero")
    with serve(policies=policies.path, loader=loader) as server:
        assert "choose one of '00折" in refusal(partial(wire.describe, server.address))[1]
        with connect(server.openpi_url) as socket, pytest.raises(ConnectionClosed, match="00折"):
            socket.recv(60)
    assert loader.started == ["same"]


def test_one_checkpoint_answers_to_its_name_or_to_none(serve, server, policy):
    with serve(policy, policy_name="fold") as named:
        names = [wire.describe(named.address, policy=name).policy_name for name in ("fold", "")]
        assert names == ["fold", "fold"]
    assert wire.describe(server.address).policy_name == ""
    assert "has no name" in refusal(partial(wire.describe, server.address, policy="fold"))[1]


def test_a_stream_keeps_its_first_choice_and_a_recording_has_it(serve, policies, case, tmp_path):
    policies.write(fold="f1", pick="p1")
    options = {"loader": ModelledLoader("zero"), "recorder": Recorder(tmp_path, 100, "server")}
    with serve(policies=policies.path, **options) as server:
        with wire.open_stream(server.address) as stream:
            assert stream.ask(asking(case, policy="pick")).chunk.fingerprint == "p1"
            assert stream.ask(wire.request_for(case)).chunk.fingerprint == "p1"
            for other in ({"policy": "fold"}, {"fingerprint": "f1"}):
                assert "keeps p1 of 'pick'" in stream.ask(asking(case, **other)).error.message
        with wire.open_stream(server.address) as stream:
            request = asking(case, policy="pick", fingerprint="f1")
            assert refusal(partial(stream.ask, request))[0] == grpc.StatusCode.FAILED_PRECONDITION
        chunks = 'pi0_policy_requests_total{fingerprint="%s",name="%s",outcome="chunk"}'
        assert wire.metric(server, chunks % ("p1", "pick")) == 2
        assert wire.metric(server, chunks % ("f1", "fold")) == 0
    recorded = [e.request.message for e in read_recording(tmp_path) if isinstance(e, Exchange)]
    assert [each.choice for each in recorded] == [pb.Choice(policy="pick", fingerprint="p1")] * 2


def test_a_larger_share_only_adds_robots_and_never_one_with_no_name():
    robots = [f"arm-{number}" for number in range(1000)]
    shares = [{r for r in robots if is_in_share("fold", r, share)} for share in (0, 0.1, 0.5, 1)]
    assert shares[0] < shares[1] < shares[2] < shares[3]
    assert [len(share) for share in shares] == pytest.approx([0, 100, 500, 1000], rel=0.2)
    assert len(shares[0]) == 0 and len(shares[3]) == 1000 and not is_in_share("fold", "", 1)
    # Replicas of different releases must agree too.
    assert [n for n in range(20) if is_in_share("fold", f"arm-{n}", 0.25)] == [8, 9, 12]


def test_only_a_choice_with_a_robots_name_gets_the_canary(serve, policies):
    policies.write(fold=with_canary("v1", "v2", 1))
    with serve(policies=policies.path, loader=ModelledLoader("zero")) as server:
        assert wire.describe(server.address, robot="arm").fingerprint == "v2"
        assert wire.describe(server.address, robot="arm", fingerprint="v1").fingerprint == "v1"
        assert wire.describe(server.address).fingerprint == "v1"
        with wire.open_stream(server.address) as older_client:
            assert (
                older_client.ask(pb.InferRequest(join=pb.Join(name="a"))).joined.fingerprint == "v1"
            )


def test_an_openpi_robot_changes_its_checkpoint_only_when_it_resets(serve, policies, case):
    def chunks(fingerprint):
        series = f'pi0_policy_request_seconds_count{{fingerprint="{fingerprint}",name="fold"}}'
        return wire.metric(server, series)

    observation = {"images": case.images, "state": case.state, "prompt": case.prompt}
    with serve(policies=policies.write(fold="v1"), loader=ModelledLoader("zero")) as server:
        with connect(f"{server.openpi_url}/?robot=arm") as socket:
            robot = Robot(socket)
            policies.write(fold=with_canary("v1", "v2", 1), pick="p1")
            wait_until(lambda: len(loaded(server.metrics_url)) == 3)
            robot.ask(observation)
            assert (chunks("v1"), chunks("v2")) == (1, 0)
            assert robot.ask({"endpoint": "reset"}) == "reset successful"
            robot.ask(observation)
            assert (chunks("v1"), chunks("v2")) == (1, 1)


def test_an_episode_counts_once_for_the_checkpoint_that_it_names(serve, policies):
    def report(identity, fingerprint, success):
        episode = pb.Episode(
            id=identity, policy_name="fold", fingerprint=fingerprint, success=success
        )
        with wire.open_stream(server.address) as stream:
            return stream.ask(pb.InferRequest(episode=episode)).WhichOneof("outcome")

    policies.write(fold=with_canary("v1", "v2", 0.1), pick="p1")
    with serve(policies=policies.path, loader=ModelledLoader("zero")) as server:
        assert {report("a", "v2", True), report("a", "v2", True)} == {"counted"}
        policies.write(fold="v1", pick="p1")
        wait_until(lambda: len(loaded(server.metrics_url)) == 2)
        assert report("b", "v2", False) == "counted"
        assert report("c", "made-up", True) == report("", "v1", True) == "error"
        series = 'pi0_policy_episodes_total{fingerprint="%s",name="fold",outcome="%s"}'
        labels = itertools.product(("v1", "v2"), ("success", "failure"))
        assert [wire.metric(server, series % each) for each in labels] == [0, 0, 1, 1]
