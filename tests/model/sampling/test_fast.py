"""π0-FAST: upstream's token ids exactly, and tokens that are no chunk never moving a robot."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pi0_client import Controller, InferenceFailed, InvalidObservation, PolicyClient
from pi0_model.checkpoint.layout import infer_sizes
from pi0_model.checkpoint.safetensors_file import in_our_layout
from pi0_model.checkpoint.weights import build_model
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.startup import start_engine
from pi0_model.engine.workspace import workspace_for
from pi0_model.errors import SetupError, UndecodableError
from pi0_model.network.ops import PLAIN
from pi0_model.sampling.decoding import Decoder
from pi0_model.transforms.action_tokens import NOT_FINITE, UNUSED, Detokenizer
from testkit import full_size, reference, wire
from tests.conftest import HeldEngine

LEROBOT, OPENPI = reference.FAST
CPU = torch.device("cpu")
PAIRS = {pair["name"]: pair for pair in reference.about(LEROBOT)["detokenize"]}


def load(name):
    checkpoint = reference.open_reference(name, max_decoding_steps=24)
    model, _ = checkpoint.load_model(CPU, torch.float32)
    cases = list(reference.cases(name).values())
    return model, checkpoint.recipe, cases, [c.prepare(checkpoint.transforms()) for c in cases]


def without_padding(ids):
    return ids[ids != UNUSED].tolist()


@pytest.mark.parametrize("name", reference.FAST)
def test_the_plain_path_gives_upstreams_prompt_logits_and_ids(name):
    model, recipe, cases, items = load(name)
    decoder = Decoder(model, recipe)
    for case, item in zip(cases, items, strict=True):
        assert item.tokens.tolist() == case.expected["tokens"].tolist() + [2] * (name == LEROBOT)
        assert without_padding(decoder.sample(item)) == case.ids, case.name
        logits = model.logits(decoder.trace(item, forced=()).states).numpy()
        assert reference.relative_error(logits, case.expected["last_logits"]) < 1e-4


@pytest.mark.parametrize(("name", "compile", "look"), [(LEROBOT, True, 1), (OPENPI, False, 5)])
def test_the_engine_gives_those_ids_alone_and_in_a_padded_batch(name, compile, look, monkeypatch):
    covering = Buckets.covering
    monkeypatch.setattr(Buckets, "covering", lambda *a: replace(covering(*a), batches=(1, 6)))
    model, recipe, cases, items = load(name)
    engine = start_engine(model, recipe, compile=compile, max_batch=6)
    engine.workspace.tokens_per_look = look  # as on a GPU, which runs past the last token
    for ids, case in zip(engine.run(items).actions, cases, strict=True):
        assert without_padding(ids) == case.ids, case.name
    for item, case in zip(items, cases, strict=True):
        assert without_padding(engine.run([item]).actions[0]) == case.ids, case.name


def test_a_nan_is_marked_and_reaches_no_other_request():
    model, recipe, cases, items = load(OPENPI)
    engine, healthy = start_engine(model, recipe, max_batch=2), items[0]
    blind = replace(healthy.images[0], pixels=np.full((224, 224, 3), np.nan))
    ids = engine.run([replace(healthy, images=(blind,) * 3), healthy]).actions
    assert list(map(without_padding, ids)) == [[NOT_FINITE], cases[0].ids]
    assert without_padding(engine.run([healthy]).actions[0]) == cases[0].ids


def test_full_size_decoding_never_reads_the_device():
    """On the meta device, any read of a value on the host raises."""
    tensors = in_our_layout(full_size.stored_tensors("pi0_fast", "meta"), "pi0_fast")
    sizes, bucket = infer_sizes("pi0_fast", tensors, 16), Bucket(2, 2, 64)
    model, _ = build_model(sizes, tensors, torch.device("meta"), torch.bfloat16)
    workspace = workspace_for(model, reference.open_reference(LEROBOT).recipe, bucket)
    workspace.prefix(bucket, PLAIN)
    workspace.denoise(2, 2, PLAIN)
    assert workspace.tokens_per_look > 1
    with pytest.raises(NotImplementedError, match="meta"):
        workspace.unfinished(2)


@pytest.fixture(scope="module")
def checkpoint():
    return reference.open_reference(LEROBOT)


def decode(checkpoint, name, ids=None, **changes):
    pair, arrays = PAIRS[name], np.load(reference.DATA / LEROBOT / f"{name}.npz")
    recipe = replace(
        checkpoint.recipe, action_horizon=pair["horizon"], action_dim=pair["action_dim"],
        raw_units=True, **changes,
    )  # fmt: skip
    detokenizer = Detokenizer(recipe, checkpoint.tokenizer, checkpoint.action_tokenizer)
    ids = arrays["generated"] if ids is None else np.array(ids(arrays["generated"].tolist()), int)
    return *detokenizer.decode(ids), arrays["model_actions"]


@pytest.mark.parametrize("name", ["detok_0", "detok_1", "detok_2", "detok_short"])
def test_detokenizing_gives_lerobots_chunk(checkpoint, name):
    chunk, filled, expected = decode(checkpoint, name, zero_fill_short_chunks=True)
    np.testing.assert_allclose(chunk, expected, atol=1e-5)
    assert filled == (name == "detok_short")


@pytest.mark.parametrize(
    ("name", "ids", "fill", "cause"),
    [
        ("detok_short", None, False, "coefficients, where 16 steps of 6 take 96"),
        ("detok_long", None, True, "coefficients, where 10 steps of 6 take 60"),
        ("detok_text_token", None, True, "no action token"),
        ("detok_seg_token", None, True, "no action token"),
        ("detok_broken_utf8", None, True, "broken character"),
        ("detok_0", lambda ids: ids[1:], True, "do not start with 'Action: '"),
        ("detok_0", lambda ids: ids[:3] + ids[-2:], True, "give 0 coefficients"),
        ("detok_0", lambda ids: [*ids[:9], NOT_FINITE], True, "not finite"),
    ],
)
def test_malformed_tokens_are_refused(checkpoint, name, ids, fill, cause):
    with pytest.raises(UndecodableError, match=cause):
        decode(checkpoint, name, ids, zero_fill_short_chunks=fill)


def test_an_implausible_chunk_is_refused(checkpoint):
    with pytest.raises(UndecodableError, match=r"max_normalized_action is 0\.1"):
        decode(checkpoint, "detok_0", max_normalized_action=0.1)


@given(st.lists(st.integers(630, 1160) | st.integers(-2, 1279), max_size=40), st.integers(0, 29))
def test_any_tokens_give_a_plausible_chunk_or_the_typed_error(checkpoint, tokens, kept):
    try:
        chunk, *_ = decode(
            checkpoint, "detok_0", lambda ids: ids[:kept] + tokens, zero_fill_short_chunks=True
        )
    except UndecodableError:
        return
    assert chunk.shape == (10, 7) and np.abs(chunk).max() <= 10


def test_zero_filled_chunks_through_a_server_are_lerobots_and_flagged(make_policy, serve):
    policy = make_policy(LEROBOT, reference.AS_UPSTREAM | {"zero_fill_short_chunks": True})
    cases = reference.cases(LEROBOT)
    with serve(policy) as server:
        for case in cases.values():
            with wire.open_stream(server.address) as stream:
                response = stream.ask(wire.request_for(case))
            assert case.error(wire.actions_of(response)) < 1e-4 and response.chunk.zero_filled
        with PolicyClient(server.address) as client:
            assert client.infer(**cases["all_cameras"].observation).zero_filled
        assert wire.metric(server, "pi0_zero_filled_chunks_total") >= len(cases)


@pytest.mark.parametrize("name", reference.FAST)
def test_by_default_those_tokens_are_a_typed_error_and_a_metric(make_policy, serve, name):
    case = next(iter(reference.cases(name).values()))
    policy = make_policy(name, {"max_decoding_steps": 24})
    with serve(policy) as server, PolicyClient(server.address) as client:
        description = client.describe()
        assert (description.policy, description.rtc_mode) == ("pi0_fast", "off")
        for _ in range(2):
            with pytest.raises(InferenceFailed, match="not an action chunk"):
                client.infer(**case.observation)
        with pytest.raises(InvalidObservation, match="takes no noise"):
            client.infer(**case.observation, noise=np.zeros((10, 32)))
        assert wire.metric(server, "pi0_undecodable_chunks_total") == 2


def test_a_controller_runs_on_whole_chunks(make_policy, serve):
    pair = np.load(reference.DATA / LEROBOT / "detok_0.npz")

    class Fluent(HeldEngine):
        def run(self, items):
            return super().run(items)._replace(actions=[pair["generated"]] * len(items))

    policy, case = make_policy(LEROBOT), reference.cases(LEROBOT)["all_cameras"]
    statistics, actions, chunks = policy.transforms.recipe.action_statistics, [], []
    expected = pair["model_actions"] * statistics.std + statistics.mean
    with serve(replace(policy, engine=Fluent(policy.engine))) as server:
        with Controller(server.address, hz=2, on_chunk=lambda c, _: chunks.append(c)) as robot:
            while len(chunks) < 2:
                action = robot.step(**case.observation)
                robot.wait() if action is None else actions.append(action)
    np.testing.assert_allclose(actions[:5], expected[:5], atol=1e-5)
    assert not any(chunk.zero_filled for chunk in chunks)


def test_the_action_tokenizer_is_found_or_asked_for_and_is_in_the_fingerprint(editable):
    copy = editable(LEROBOT)
    with pytest.raises(SetupError, match=r"lerobot/fast-action-tokenizer.*--action-tokenizer"):
        copy.open(action_tokenizer=None)
    with copy.step("action_tokenizer_processor") as step:
        step["config"]["action_tokenizer_name"] = str(reference.ACTION_TOKENIZER)
    assert copy.open(action_tokenizer=None).action_tokenizer.path == reference.ACTION_TOKENIZER
    own = shutil.copytree(reference.ACTION_TOKENIZER, copy.folder / "action_tokenizer")
    shutil.rmtree(own / "bpe_tokenizer")
    fingerprint = copy.open().load_model(CPU, torch.float32)[1]
    assert copy.open(action_tokenizer=None).load_model(CPU, torch.float32)[1] == fingerprint
    with copy.json("action_tokenizer/processor_config.json") as settings:
        settings["scale"] = 50
    assert copy.open(action_tokenizer=None).load_model(CPU, torch.float32)[1] != fingerprint
    with pytest.raises(SetupError, match="no action tokenizer at"):
        copy.open(action_tokenizer=str(reference.TOKENIZER.parent / "hf"))


def test_what_does_not_apply_is_refused(editable):
    copy = editable(LEROBOT)
    with pytest.raises(SetupError, match="real-time chunking does not apply"):
        copy.open(rtc_mode="guided")
    with copy.json() as config:
        config["temperature"] = 0.7
    with pytest.raises(SetupError, match="temperature"):
        copy.open()
