"""Real-time chunking: LeRobot's outputs at the sampler, and the way through robot units apart."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.startup import start_engine
from pi0_model.errors import SetupError
from pi0_model.network.gemma import Span, rope_frequencies, rope_table
from pi0_model.network.model import embed_time
from pi0_model.network.ops import Modulation, rms_norm
from pi0_model.sampling.flow import Flow, Sampler
from pi0_model.transforms import Transforms
from pi0_model.transforms.rtc import make_guide, step_weights
from testkit import reference

FLOW_MODELS = ["lerobot_pi0", "lerobot_pi05"]


def load(name, **changes):
    checkpoint = open_checkpoint(
        str(reference.checkpoint(name)), tokenizer=str(reference.TOKENIZER)
    )
    recipe = replace(checkpoint.recipe, **reference.AS_UPSTREAM, **changes)
    model, _ = checkpoint.load_model(torch.device("cpu"), torch.float32)
    return model, recipe, Transforms(recipe, checkpoint.sizes, checkpoint.tokenizer)


def entry(name, index):
    settings = json.loads((reference.DATA / name / "cases.json").read_bytes())["rtc"][index]
    arrays = np.load(reference.DATA / name / f"{settings['name']}.npz")
    case = reference.cases(name)[settings["case"]]
    case.expected = dict(arrays)
    changes = {
        "rtc_schedule": settings["schedule"].lower(),
        "rtc_max_guidance_weight": settings["max_guidance_weight"],
        "rtc_execution_horizon": settings["execution_horizon"],
    }
    return case, settings["inference_delay"], changes


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("name", FLOW_MODELS)
@pytest.mark.parametrize(
    ("mode", "key"), [("guided", "model_actions"), ("exact", "not_upstream_true_vjp_model_actions")]
)
def test_the_sampler_gives_lerobots_guided_chunks(name, index, mode, key):
    case, delay, changes = entry(name, index)
    model, recipe, transforms = load(name, rtc_mode=mode, **changes)
    previous, expected = case.expected["prev_chunk"], case.expected[key]
    end = min(len(previous), recipe.rtc_execution_horizon)
    guide = make_guide(previous, step_weights(recipe.rtc_schedule, delay, end), 50, 32)
    np.testing.assert_allclose(guide.weights, case.expected["prefix_weights"], atol=1e-6)
    actions = Sampler(model, recipe).sample(replace(case.prepare(transforms), guide=guide))
    assert reference.relative_error(actions[:, : expected.shape[1]], expected) < 1e-4


def test_the_zeros_schedule_guides_only_the_delay():
    assert step_weights("zeros", 2, 5).tolist() == [1, 1, 0, 0, 0]
    assert step_weights("linear", 9, 3).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "flat"), [("lerobot_pi0", 5), ("lerobot_pi05", 4), ("lerobot_pi05_relative", None)]
)
def test_a_leftover_comes_back_through_the_true_inverse(name, flat):
    _, recipe, transforms = load(
        name, normalization_eps=0.1
    )  # large, to tell the two inverses apart
    case = reference.cases(name)["all_cameras"]
    leftover = transforms.finish(case.prepare(transforms), case.noise)[10:]
    guide = case.prepare(transforms, leftover=leftover, delay=3).guide
    expected = np.zeros_like(case.noise)
    expected[:-10, : recipe.action_dim] = case.noise[10:, : recipe.action_dim]
    if flat is not None:
        expected[:-10, flat] = 0 if name == "lerobot_pi0" else -1  # as in training
    np.testing.assert_allclose(guide.target, expected, atol=1e-4)


def test_steps_past_a_short_leftover_weigh_zero():
    _, _, transforms = load("lerobot_pi0", rtc_schedule="ones", rtc_execution_horizon=25)
    case = reference.cases("lerobot_pi0")["all_cameras"]
    guide = case.prepare(transforms, leftover=case.expected["actions"][:4], delay=9).guide
    assert guide.weights.tolist() == [1] * 4 + [0] * 46


@pytest.mark.parametrize("mode", ["guided", "trained"])
def test_two_robots_with_relative_actions_each_keep_their_own_path(mode):
    model, recipe, transforms = load(
        "lerobot_pi05_relative", rtc_mode=mode, rtc_training_max_delay=8
    )
    a, b = (reference.cases("lerobot_pi05_relative")[name] for name in ("all_cameras", "resize"))
    leftovers = [case.expected["actions"][12:] for case in (a, b)]
    a.state, b.state = a.state + 0.3, b.state - 0.2  # they have moved since those chunks
    items = [
        c.prepare(transforms, leftover=rest, delay=5)
        for c, rest in zip((a, b), leftovers, strict=True)
    ]
    chunks = start_engine(model, recipe, max_batch=2).run(items).actions
    for item, chunk, leftover in zip(items, chunks, leftovers, strict=True):
        assert np.abs(transforms.finish(item, chunk)[:5] - leftover[:5]).max() < 0.1


@pytest.mark.parametrize(
    ("name", "mode", "compile"),
    [
        *(("lerobot_pi0", mode, False) for mode in ("guided", "exact", "trained", "off")),
        *(("lerobot_pi05", mode, True) for mode in ("exact", "trained")),
    ],
)
def test_robots_with_and_without_a_leftover_share_a_batch(name, mode, compile):
    model, recipe, transforms = load(name, rtc_mode=mode, rtc_training_max_delay=6, num_steps=3)
    case = reference.cases(name)["all_cameras"]
    alone = case.prepare(transforms)
    guided = case.prepare(transforms, leftover=case.expected["actions"][20:], delay=4)
    unguided = Sampler(model, replace(recipe, rtc_mode="off")).sample(alone)
    expected = Sampler(model, recipe).sample(guided)
    actions = start_engine(model, recipe, compile=compile, max_batch=2).run([alone, guided]).actions
    assert reference.relative_error(actions[0], unguided) < 1e-5
    assert reference.relative_error(actions[1], expected) < 1e-4
    assert (reference.relative_error(expected, unguided) > 0.1) == (mode != "off")


@pytest.mark.parametrize("name", FLOW_MODELS)
def test_trained_mode_clamps_rows_and_shows_them_at_time_zero(name):
    """No upstream output exists for this mode, so the expected step is built token by token."""
    model, recipe, transforms = load(
        name, rtc_mode="trained", rtc_training_max_delay=3, num_steps=1
    )
    case = reference.cases(name)["all_cameras"]
    item = replace(case.prepare(transforms, leftover=case.expected["actions"], delay=7), images=())
    sampler, length, has_state = Sampler(model, recipe), len(item.tokens), recipe.policy == "pi0"
    lengths, cache = torch.tensor([length]), sampler.new_cache(1, 50 + has_state + length)
    sampler.fill_prefix(model.embed_text(torch.tensor(item.tokens))[None], lengths, cache)
    flow = [torch.tensor(array)[None] for array in (item.noise, item.state, *item.guide)]
    actions = sampler.denoise(Flow(*flow), lengths, cache.clone())[0]

    x = torch.cat([flow[2][0, :3], flow[0][0, 3:]])
    times = [
        model.condition_on(embed_time(torch.tensor(float(i >= 3)), 32, 0.004, 4.0))
        for i in range(50)
    ]
    tokens = torch.stack(
        [model.embed_actions(row, time) for row, time in zip(x, times, strict=True)]
    )
    positions, first, norms = length + torch.arange(50), None, times[0].norms
    if has_state:
        tokens = torch.cat([tokens, model.state_in(flow[1])])
        positions, first = torch.cat([positions + 1, lengths]), torch.tensor([0] * 50 + [50])
    else:
        tables = torch.stack([time.norm_table for time in times], dim=2)
        norms = [Modulation(*parts) for parts in tables]
    span = Span(rope_table(positions, rope_frequencies(16)), first, lengths + len(tokens))
    velocity = model.action_out(rms_norm(model.expert(tokens, norms, cache, span), *norms[-1][:2]))
    torch.testing.assert_close(actions, torch.cat([x[:3], (x - velocity[:50])[3:]]))


def test_the_checkpoint_chooses_the_mode_and_its_settings(editable):
    copy = editable("lerobot_pi05")
    assert copy.open().recipe.rtc_mode == "guided"
    with pytest.raises(SetupError, match="rtc_training_max_delay"):
        copy.open(rtc_mode="trained")
    with copy.json() as config:
        config["rtc_training_max_delay"] = 8
        config["rtc_config"] = {
            "enabled": True,
            "prefix_attention_schedule": "ONES",
            "execution_horizon": 12,
        }
    recipe = copy.open().recipe
    assert (recipe.rtc_mode, recipe.rtc_schedule, recipe.rtc_execution_horizon) == (
        "trained",
        "ones",
        12,
    )
    assert copy.open(rtc_mode="off").recipe.rtc_mode == "off"
