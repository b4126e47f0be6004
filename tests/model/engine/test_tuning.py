"""Tuning, with candidates that a CPU can run, and its result as data."""

import math
from dataclasses import replace

import pytest
import torch

from pi0_model.backends.backend import STAGES, Backend
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine import engine, tuning, tuning_cache
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.plan import Plan, Tuned
from pi0_model.engine.startup import start_engine
from pi0_model.errors import SetupError
from testkit import reference
from testkit.float32_sums import Float32Sums

UNTUNED = Plan("tuned", dict.fromkeys(STAGES, ("sums", "forms")))


class Forms(Backend):
    """Each form scales the MLP's first half, but for one that does not fit and one that fails."""

    def candidates(self, target, stage, batch):
        return {
            "vision_mlp" if stage == "vision" else "gated_mlp": [0.5, "too large", ("fails",), 1.0]
        }

    def ops(self, below, target, choice):
        def scaled(op, factor):
            return lambda *arguments: op(*arguments) * float(factor)

        return replace(below, **{k: scaled(getattr(below, k), v) for k, v in choice.items() if v})

    def is_too_large(self, error):
        return isinstance(error, ValueError)


def test_tuning_keeps_only_what_is_faster():
    def cost(choice):
        return 9 + {None: 0, "a": 1, "b": -1}[choice["x"]] + (math.inf if choice["y"] else 0)

    assert tuning.fastest(cost, {"x": ["a", "b"], "y": ["wrong"]}) == {"x": "b", "y": None}


def test_a_bucket_gives_way_to_a_longer_one_that_is_faster():
    buckets, costs = Buckets((1,), (3,), (16, 32, 48, 64)), {16: 5.4, 32: 6.2, 48: 5.6, 64: 5.55}
    buckets = replace(buckets, slow=tuning.slow_buckets(lambda b: costs[b.text], buckets))
    padded = [buckets.nearest(1, 3, tokens) for tokens in (16, 17, 48, 49)]
    assert padded == [Bucket(1, 3, text) for text in (16, 48, 48, 64)]


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts an engine that takes the first right form. Returns its plan, and whether it tuned."""

    def first_that_counts(cost, candidates):
        searches.append(candidates)
        choices = ({op: form} for op, forms in candidates.items() for form in forms)
        return next(choice for choice in choices if cost(choice) < math.inf)

    def start(name="demo", plan=UNTUNED, max_batch=1, **changes):
        checkpoint = open_checkpoint(name) if name == "demo" else reference.open_reference(name)
        model = checkpoint.load_model(torch.device("cpu"), torch.bfloat16)[0]
        recipe = replace(checkpoint.recipe, num_steps=2, **changes)
        searches.clear()
        return start_engine(model, recipe, max_batch=max_batch, plan=plan).plan, bool(searches)

    searches = []
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "fastest", first_that_counts)
    monkeypatch.setitem(BACKENDS, "forms", Forms())
    monkeypatch.setitem(BACKENDS, "sums", Float32Sums())
    return start


@pytest.mark.parametrize("name", ["demo", "lerobot_pi0_fast"])
def test_each_stage_takes_the_first_right_form_and_a_given_plan_is_not_tuned_again(name, start):
    plan, _ = start(name, max_batch=2)
    chosen = {(tuned.stage, tuned.batch): [*tuned.choice.values()] for tuned in plan.tuned}
    assert chosen == {(stage, batch): [1.0] for stage in STAGES for batch in (1, 2)}
    assert [ms < math.inf for _, ms in plan.tuned[0].trials] == [False, False, False, True]
    assert start(name, Plan.from_json(plan.to_json()), max_batch=2) == (plan, False)


def test_a_restart_tunes_again_only_for_other_work_or_other_code(start, monkeypatch):
    plan, _ = start()
    assert start() == (plan, False)
    assert start(max_batch=2)[1] and start(rtc_mode="off")[1] and not start()[1]
    monkeypatch.setattr(tuning_cache, "_source_code", list)
    assert start()[1]


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", (b"1.0", b"1.01")])
def test_a_damaged_file_is_replaced(start, tmp_path, damage):
    plan, _ = start()
    (file,) = tmp_path.glob("pi0-tuning/*")
    file.write_bytes(file.read_bytes().replace(*damage) if isinstance(damage, tuple) else damage)
    assert [start(), start()] == [(plan, True), (plan, False)]


def test_saved_choices_are_checked_and_tuned_again_if_they_are_wrong(start, monkeypatch):
    def halve(tuned):
        return replace(tuned, choice=dict.fromkeys(tuned.choice, 0.5))

    with monkeypatch.context() as patch:
        save = tuning_cache.TuningCache.save
        wrong = lambda cache, plan: save(cache, replace(plan, tuned=(*map(halve, plan.tuned),)))  # noqa: E731
        patch.setattr(tuning_cache.TuningCache, "save", wrong)
        plan, _ = start()
    assert [start(), start()] == [(plan, True), (plan, False)]


def test_choices_are_not_saved_while_memory_is_short(start, monkeypatch, tmp_path):
    def short_of_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    def ops(self, below, target, choice, usual=Forms.ops):
        hungry = {op: short_of_memory for op, form in choice.items() if form == 0.5}
        return replace(usual(self, below, target, choice), **hungry)

    monkeypatch.setattr(Forms, "ops", ops)
    with pytest.raises(SetupError, match="out of memory"):
        start()
    assert not list(tmp_path.glob("pi0-tuning/*"))


def test_a_cache_that_cannot_be_written_only_means_tuning_again(start, tmp_path, caplog):
    (tmp_path / "pi0-tuning").touch()
    assert start()[1] and start()[1] and "cannot save" in caplog.text


def test_a_captured_path_times_every_bucket_and_serves_past_the_slow_ones(start, monkeypatch):
    def slow_if_short(work, target):
        work()
        return 2.0 if Bucket(1, 2, 16) in work.args else 1.0

    for module in (tuning, engine):
        monkeypatch.setattr(module, "capture", lambda work, **_: work() or work)
    monkeypatch.setattr(tuning, "_milliseconds", slow_if_short)
    captured = replace(UNTUNED, graphs=True)
    plan, _ = start(plan=captured, max_prompt_tokens=32)
    assert plan.slow_buckets == (Bucket(1, 2, 16),)
    assert start(plan=captured, max_prompt_tokens=32) == (plan, False)


def test_tiles_come_back_from_json():
    pytest.importorskip("triton", reason="Triton is published for Linux only")
    choice = {"close_attention": ((32, 0, 128, 1, 8, 8), (16, 256, 64, 2, 8, 1)), "attend": None}
    choice |= {"gated_mlp+close_mlp": ((64,) * 4, (32,) * 4), "prefetch": ("close_attention",)}
    plan = Plan("kernels", {"denoise": ("triton",)}, True, (Tuned("denoise", 1, "triton", choice),))
    loaded = Plan.from_json(plan.to_json())
    assert loaded == plan
    kernels = loaded.ops(None, "denoise", 1)
    attending, closing = kernels.close_attention.args[0]
    assert (attending.splits, closing.columns, closing.prefetch) == (8, 256, True)
    assert (kernels.close_mlp.args[0].rows, kernels.close_mlp.args[0].prefetch) == (32, False)


@pytest.mark.parametrize(
    "text", ["", "[]", Plan("", {"prefix": ("new",)}).to_json(), Plan("", {"new": ()}).to_json()]
)
def test_a_plan_that_is_broken_or_from_another_version(text):
    with pytest.raises(SetupError, match="not a plan"):
        Plan.from_json(text)
