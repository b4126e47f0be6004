"""Outliers where a trained Gemma has them: in the inputs of its last three down projections."""

import numpy as np
import torch

from pi0_model.engine.buckets import Buckets
from pi0_model.engine.engine import Engine
from pi0_model.engine.paths import paths
from pi0_model.engine.weights import Weights
from pi0_model.engine.workspace import workspace_for

_SPACING = 2048  # between the hidden columns that get them
WAYS = {"bfloat16": {}, "FP8": {"fp8_vision": True}, "int8": {"int8": True}}


@torch.no_grad()
def with_outliers(model, factor, cancelled):
    """If `cancelled`, smaller weights undo them, so that the policy is as it was."""
    for block in model.language.blocks[-3:]:
        _, up = block.gate_up.weight.chunk(2)
        up[::_SPACING] *= factor
        if cancelled:
            block.down.weight[:, ::_SPACING] /= factor
    return model


def action_errors(load, recipe, items):
    """For FP8 and int8, each action dimension's relative L2 error against bfloat16."""
    actions = {}
    for way, options in WAYS.items():
        weights, buckets = Weights(load), Buckets.covering(recipe, 1)
        plan = paths(weights.target, recipe, compile=False, **options)[0]
        workspace = workspace_for(weights.for_plan(plan), recipe, buckets.largest_first()[0])
        engine = Engine(workspace, buckets, plan)  # with no start-up check, which might refuse it
        actions[way] = np.concatenate([engine.run([item]).actions[0] for item in items])
        del weights, workspace, engine
    expected = actions.pop("bfloat16")[:, : recipe.action_dim]
    return {
        way: np.linalg.norm(found[:, : recipe.action_dim] - expected, axis=0)
        / np.linalg.norm(expected, axis=0)
        for way, found in actions.items()
    }
