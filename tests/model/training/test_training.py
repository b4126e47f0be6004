import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from pi0_client import PolicyClient
from pi0_client.frames import resize
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.saved import save_checkpoint
from pi0_model.engine.startup import start_engine
from pi0_model.errors import ObservationError, SetupError
from pi0_model.network.gemma import Block
from pi0_model.sampling.flow import Sampler
from pi0_model.sampling.passes import Passes
from pi0_model.training import low_rank
from pi0_model.training.batches import Example, collate
from pi0_model.training.loss import Draw, draw_for, flow_loss, squared_errors
from pi0_model.training.parameters import Lora
from pi0_model.training.trainer import Options, train
from pi0_model.transforms.rtc import make_guide
from testkit import reference

CPU = torch.device("cpu")
FLOW = ("lerobot_pi0", "lerobot_pi05")


class Setup:
    """A reference model, and LeRobot's two training examples for it."""

    def __init__(self, name, **recipe):
        folder = reference.checkpoint(name)
        self.checkpoint = reference.open_reference(name, **recipe)
        self.recipe, self.transforms = self.checkpoint.recipe, self.checkpoint.transforms()
        self.model, _ = self.checkpoint.load_model(CPU, torch.float32)
        self.passes = Passes(self.model, self.recipe)
        entries = reference.about(name)["loss"]
        self.expected = [dict(np.load(folder.parent / f"{e['name']}.npz")) for e in entries]
        self.cases = [reference.cases(name)[entry["case"]] for entry in entries]
        self.examples = [
            Example(
                {k: resize(v, 224) for k, v in c.images.items()}, c.state, c.prompt, e["actions"]
            )
            for c, e in zip(self.cases, self.expected, strict=True)
        ]
        self.batch = collate(self.examples, self.transforms, CPU)
        noise, time = (
            torch.tensor(np.array([e[k] for e in self.expected])) for k in ("noise", "time")
        )
        self.draw = Draw(noise, time.float().flatten(), torch.zeros(2))

    def train(self, steps=2, **options):
        options = Options(steps=steps, learning_rate=1e-3, **options)
        return list(train(self.model, self.transforms, itertools.repeat(self.examples), options))

    def actions(self):
        item = self.cases[0].prepare(self.transforms)
        return self.transforms.finish(item, Sampler(self.model, self.recipe).sample(item))


@pytest.mark.parametrize("name", FLOW)
def test_the_loss_is_lerobots_in_a_batch_of_unequal_cameras(name):
    setup = Setup(name)
    errors = squared_errors(setup.passes, setup.batch, setup.draw).numpy()
    for row, expected in enumerate(setup.expected):
        assert (
            reference.relative_error(setup.batch.actions[row].numpy(), expected["model_actions"])
            < 1e-6
        )
        assert reference.relative_error(errors[row], expected["loss"]) < 1e-4
    mean = np.mean([expected["mean_loss"] for expected in setup.expected])
    assert flow_loss(setup.passes, setup.batch, setup.draw).item() == pytest.approx(mean, rel=1e-4)


def test_times_follow_the_beta_law_and_delays_reach_their_limit():
    draw = draw_for(torch.zeros(40_000, 1, 1), 4, torch.Generator().manual_seed(0))
    for time in (0.1, 0.5, 0.9):
        assert (draw.time < 0.001 + 0.999 * time).float().mean() == pytest.approx(
            time**1.5, abs=0.01
        )
    assert draw.time.min() >= 0.001 and draw.time.max() <= 1
    shares = (draw.delay.bincount() / len(draw.delay)).tolist()
    assert shares == pytest.approx([0.5, 0.125, 0.125, 0.125, 0.125], abs=0.01)


@pytest.mark.parametrize("name", FLOW)
def test_training_with_a_prefix_shows_the_network_what_serving_does(name):
    setup = Setup(name, rtc_mode="trained", rtc_training_max_delay=8, num_steps=1)
    draw = setup.draw._replace(time=torch.ones(2), delay=torch.tensor([5, 0]))
    errors = squared_errors(setup.passes, setup.batch, draw).numpy()
    counted = []
    for row, delay in enumerate(draw.delay.tolist()):
        actions, noise = setup.batch.actions[row].numpy(), draw.noise[row].numpy()
        guide = make_guide(actions, np.ones(delay), *noise.shape)
        item = replace(setup.cases[row].prepare(setup.transforms), noise=noise, guide=guide)
        # One Euler step from pure noise misses the actions by the velocity's error.
        missed = (Sampler(setup.model, setup.recipe).sample(item) - actions)[delay:] ** 2
        assert reference.relative_error(errors[row, delay:], missed) < 1e-4
        counted.append(missed[:, : setup.recipe.action_dim])
    loss = flow_loss(setup.passes, setup.batch, draw).item()
    assert loss == pytest.approx(np.concatenate(counted).mean(), rel=1e-4)


@pytest.mark.parametrize("name", FLOW)
def test_gradient_checkpointing_keeps_the_gradients_and_stores_less(name):
    setup, gradients, stored = Setup(name), [], []
    setup.model.requires_grad_(True)
    for recompute in (False, True):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, sizes=sizes: (sizes.append(tensor.numel()), tensor)[1], lambda t: t
        ):
            loss = flow_loss(setup.passes, setup.batch, setup.draw, recompute)
        gradients.append(torch.autograd.grad(loss, list(setup.model.parameters())))
        stored.append(sum(sizes))
    torch.testing.assert_close(*gradients)
    assert stored[1] < stored[0] / 4


def test_gradients_match_finite_differences_through_the_cache():
    setup = Setup("lerobot_pi0")
    for name in (
        "vision.projector.weight",
        "language.blocks.0.qkv.weight",
        "language.last_kv.weight",
    ):
        parameter = setup.model.get_parameter(name).requires_grad_()
        (gradient,) = torch.autograd.grad(
            flow_loss(setup.passes, setup.batch, setup.draw), parameter
        )
        losses = []
        with torch.no_grad():
            for move in (0.01, -0.02, 0.01):
                parameter += move * gradient / gradient.norm()
                losses.append(flow_loss(setup.passes, setup.batch, setup.draw).item())
        assert (losses[0] - losses[1]) / 0.02 == pytest.approx(gradient.norm().item(), rel=0.02)


@pytest.mark.parametrize(
    ("trained", "frozen"),
    [
        ("all", ()),
        ("all_but_vision", ("vision.patches", "vision.positions", "vision.blocks", "vision.norms")),
        ("expert", ("vision", "embedding", "language")),
    ],
)
def test_frozen_parameters_do_not_move_and_the_others_do(trained, frozen):
    setup = Setup("lerobot_pi0")
    before = copy.deepcopy(setup.model.state_dict())
    setup.train(1, trained=trained, gradient_checkpointing=True)
    for name, after in setup.model.state_dict().items():
        assert torch.equal(after, before[name]) == name.startswith(frozen), name


@pytest.mark.parametrize(
    ("name", "tower"), [("lerobot_pi0", "language"), ("lerobot_pi05", "expert")]
)
def test_a_lora_run_is_served_as_it_was_trained(name, tower, tmp_path, make_policy, serve):
    setup = Setup(name)
    before, untrained = copy.deepcopy(setup.model.state_dict()), setup.actions()
    setup.train(3, trained=Lora(on=(tower,), rank=4), gradient_checkpointing=True)
    for key, value in setup.model.state_dict().items():
        if key.endswith((".0.up", ".0.down")):
            assert key.startswith(tower) and value.any()
        else:
            assert torch.equal(
                value, before[key.replace("parametrizations.weight.original", "weight")]
            )
    assert reference.relative_error(setup.actions(), untrained) > 1e-3

    save_checkpoint(tmp_path / "run", setup.model, setup.recipe, setup.checkpoint.tokenizer)
    policy = make_policy(checkpoint=str(tmp_path / "run"), tokenizer=None)
    assert policy.transforms.recipe == setup.recipe
    with serve(policy) as server, PolicyClient(server.address) as client:
        chunk = client.infer(**setup.cases[0].observation, noise=setup.cases[0].noise)
    assert reference.relative_error(chunk.actions, setup.actions()) < 1e-5


@pytest.mark.parametrize("options", [{}, {"optimizer": "muon", "bfloat16": True}])
def test_training_lowers_the_loss(options):
    setup = Setup("lerobot_pi05", rtc_training_max_delay=4)
    before = flow_loss(setup.passes, setup.batch, setup.draw).item()
    assert len(setup.train(6, **options)) == 6
    assert flow_loss(setup.passes, setup.batch, setup.draw).item() < 0.95 * before


@pytest.mark.parametrize("recompute", [False, True])
def test_lora_apart_has_the_loss_and_gradients_of_the_merged_weights(recompute, monkeypatch):
    setup = Setup("lerobot_pi0")
    setup.train(2, trained=Lora(rank=2, alpha=8))
    factors = [p for p in setup.model.parameters() if p.requires_grad]

    def loss_and_gradients():
        loss = flow_loss(setup.passes, setup.batch, setup.draw, recompute)
        return loss, *torch.autograd.grad(loss, factors)

    apart = loss_and_gradients()
    monkeypatch.setattr(low_rank, "run_block", Block.forward)
    torch.testing.assert_close(apart, loss_and_gradients())


def test_a_second_run_can_follow_a_lora_run():
    setup = Setup("lerobot_pi0")
    setup.train(1, trained=Lora(rank=2))
    actions = setup.actions()
    assert list(train(setup.model, setup.transforms, [], Options(steps=1))) == []
    np.testing.assert_array_equal(setup.actions(), actions)
    assert setup.model.state_dict().keys() == Setup("lerobot_pi0").model.state_dict().keys()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"images": {"cam_high": np.zeros((480, 640, 3), np.uint8)}}, "long side of 224"),
        ({"images": {"cam_high": np.full((224, 224, 3), 0.5)}}, "expected 0..255"),
        ({"actions": np.zeros((49, 14))}, r"\(50, 14\)"),
        ({"actions": np.full((50, 14), np.nan)}, "finite"),
        ({"state": np.zeros(13)}, "expected 14"),
    ],
)
def test_a_bad_example_is_refused(change, cause):
    setup = Setup("lerobot_pi0")
    with pytest.raises(ObservationError, match=cause):
        collate([setup.examples[0]._replace(**change)], setup.transforms, CPU)


def test_data_that_moves_a_constant_dimension_is_refused():
    setup = Setup("lerobot_pi05")
    moved = setup.examples[0]._replace(actions=setup.examples[0].actions + 0.001)
    with pytest.raises(ObservationError, match=r"dimensions \[4\], which are constant"):
        collate([moved], setup.transforms, CPU)


def test_a_camera_that_serving_would_leave_out_is_refused():
    setup = Setup("lerobot_pi05")
    images = setup.examples[0].images | {"empty_camera_0": np.zeros((224, 224, 3), np.uint8)}
    with pytest.raises(ObservationError, match=r"empty_camera_0'\] are empty"):
        collate([setup.examples[0]._replace(images=images)], setup.transforms, CPU)


def test_mistyped_options_are_refused():
    with pytest.raises(ValueError, match="adamw or muon"):
        Options(steps=1, optimizer="Muon")
    with pytest.raises(ValueError, match="a tuple"):
        Lora(on="expert")


def test_a_checkpoint_is_neither_saved_over_other_files_nor_lost(tmp_path):
    setup, taken = Setup("lerobot_pi0"), tmp_path / "run"
    taken.mkdir()
    (taken / "notes.txt").write_text("mine")
    with pytest.raises(SetupError, match=f"not empty, .* saved as {taken}-2"):
        save_checkpoint(taken, setup.model, setup.recipe, setup.checkpoint.tokenizer)
    assert [path.name for path in taken.iterdir()] == ["notes.txt"]
    assert open_checkpoint(f"{taken}-2").recipe == setup.recipe


def test_a_checkpoint_saved_in_format_1_still_gives_its_actions():
    checkpoint = open_checkpoint(str(reference.DATA / "saved_format_1"))
    case, transforms = reference.cases("lerobot_pi05")["all_cameras"], checkpoint.transforms()
    sampler = Sampler(checkpoint.load_model(CPU, torch.float32)[0], checkpoint.recipe)
    item = case.prepare(transforms)
    assert case.error(transforms.finish(item, sampler.sample(item))) < 1e-4


@pytest.mark.parametrize("trained", ["all", Lora()])
def test_a_run_can_be_evaluated_then_trained_on_and_saved(trained, tmp_path):
    setup = Setup("lerobot_pi0", num_steps=2)
    item = setup.cases[0].prepare(setup.transforms)
    options = Options(steps=2, learning_rate=1e-3, trained=trained)
    losses = train(setup.model, setup.transforms, itertools.repeat(setup.examples), options)
    next(losses)
    halfway = Sampler(setup.model, setup.recipe).sample(item)
    engine = start_engine(setup.model, setup.recipe)
    next(losses)
    assert reference.relative_error(engine.run([item]).actions[0], halfway) < 1e-5

    save_checkpoint(tmp_path / "run", setup.model, setup.recipe, setup.checkpoint.tokenizer)
    saved, _ = open_checkpoint(str(tmp_path / "run")).load_model(CPU, torch.float32)
    final = Sampler(setup.model, setup.recipe).sample(item)
    assert reference.relative_error(Sampler(saved, setup.recipe).sample(item), final) < 1e-5
    assert reference.relative_error(final, halfway) > 1e-3
