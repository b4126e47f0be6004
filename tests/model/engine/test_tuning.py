"""Tuning, with candidates that a CPU can run, and its result as data."""

import math
from dataclasses import replace

import pytest
import torch

from pi0_model.backends.backend import STAGES, Backend
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine import tuning
from pi0_model.engine.plan import Plan, Tuned
from pi0_model.engine.startup import start_engine
from pi0_model.errors import SetupError
from testkit import reference
from testkit.float32_sums import Float32Sums


class Forms(Backend):
    """Each form scales the MLP's first half, but for one that does not fit."""

    def candidates(self, target, stage, batch):
        return {"vision_mlp" if stage == "vision" else "gated_mlp": [0.5, "too large", 1.0]}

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


@pytest.mark.parametrize("name", ["demo", "lerobot_pi0_fast"])
def test_each_stage_takes_the_first_right_form_and_a_saved_plan_is_not_tuned_again(
    name, monkeypatch
):
    def first_that_counts(cost, candidates):
        choices = ({op: form} for op, forms in candidates.items() for form in forms)
        return next(choice for choice in choices if cost(choice) < math.inf)

    monkeypatch.setattr(tuning, "fastest", first_that_counts)
    monkeypatch.setitem(BACKENDS, "forms", Forms())
    monkeypatch.setitem(BACKENDS, "sums", Float32Sums())
    checkpoint = open_checkpoint(name) if name == "demo" else reference.open_reference(name)
    model, recipe = checkpoint.load_model(torch.device("cpu"), torch.bfloat16)[0], checkpoint.recipe
    untuned = Plan("tuned", dict.fromkeys(STAGES, ("sums", "forms")))
    plan = start_engine(model, recipe, max_batch=2, plan=untuned).plan
    chosen = {(tuned.stage, tuned.batch): [*tuned.choice.values()] for tuned in plan.tuned}
    assert chosen == {(stage, batch): [1.0] for stage in STAGES for batch in (1, 2)}

    monkeypatch.delattr(tuning, "fastest")
    assert (
        start_engine(model, recipe, max_batch=2, plan=Plan.from_json(plan.to_json())).plan == plan
    )


def test_tiles_come_back_from_json():
    pytest.importorskip("triton", reason="Triton is published for Linux only")
    choice = {"close_attention": ((32, 0, 128, 1, 8, 8), (16, 256, 64, 2, 8, 1)), "attend": None}
    plan = Plan("kernels", {"denoise": ("triton",)}, True, (Tuned("denoise", 1, "triton", choice),))
    loaded = Plan.from_json(plan.to_json())
    assert loaded == plan
    attending, closing = loaded.ops(None, "denoise", 1).close_attention.args[0]
    assert (attending.splits, closing.columns) == (8, 256)


@pytest.mark.parametrize(
    "text", ["", "[]", Plan("", {"prefix": ("new",)}).to_json(), Plan("", {"new": ()}).to_json()]
)
def test_a_plan_that_is_broken_or_from_another_version(text):
    with pytest.raises(SetupError, match="not a plan"):
        Plan.from_json(text)
