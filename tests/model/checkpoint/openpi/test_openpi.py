"""What an openpi checkpoint does not record: its config, its statistics and its robot's units."""

import json
import re
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from pi0_client.wire.matrices import write_matrix
from pi0_model.checkpoint import norm_stats
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.openpi import jax_names
from pi0_model.checkpoint.openpi.presets import PRESETS, Weights, apply_presets
from pi0_model.errors import ObservationError, SetupError
from pi0_model.recipe.draft import Draft
from pi0_model.sampling.flow import Sampler
from pi0_model.transforms.aloha import CONVERSIONS
from testkit import reference, wire
from tests.conftest import REAL_FILES, needs_real_files

FACTS = json.loads((reference.DATA / "openpi_configs.json").read_bytes())
STANDARD = [
    name
    for name, facts in FACTS.items()
    if facts["robot"] and facts["action_tokenizer"] in (None, "FASTTokenizer")
]
DROID, LIBERO = "openpi_pi05_droid", "openpi_pi05_libero"
Z_SCORES = dict.fromkeys(("state_normalization", "action_normalization"), "mean_std")


def lines_asked_for(copy, **options):
    with pytest.raises(SetupError, match="Add to a recipe") as refusal:
        copy.open(**options)
    lines = re.findall(r'("\w+": \S+) \(', str(refusal.value))
    return json.loads("{" + ", ".join(lines) + "}")


def preset(name, source="here"):
    facts, draft = FACTS[name], Draft()
    if source == "here":
        draft.override("openpi_config", name, "the test")
    draft.set("read", "the test", policy=facts["model"])
    weights = Weights(facts["model"], "lora" in facts["paligemma_variant"], facts["action_dim"])
    return draft, apply_presets(source, weights, (), draft, saved_at=1.78e9)


def test_the_presets_are_openpis_configs():
    assert list(PRESETS.configs) == STANDARD
    for name in STANDARD:
        facts, (draft, config) = FACTS[name], preset(name)
        mode = {"zscore": "mean_std", "quantile": "quantiles"}[facts["normalization"]]
        expected = {
            "action_horizon": facts["action_horizon"],
            "max_prompt_tokens": facts["max_token_len"],
            "action_dim": facts["robot_action_dim"],
            "state_normalization": mode,
            "action_normalization": mode,
            "relative_actions": tuple(facts["delta_mask"] or ()),
            "robot_conversion": "aloha" if facts["adapt_to_pi"] else None,
            "default_prompt": facts["default_prompt"],
            "openpi_metadata": facts["policy_metadata"],
        }
        assert {field: draft.get(field) for field in expected} == expected, name
        reads_state = facts["model"] != "pi0" and draft.get("state_in_prompt") is not False
        assert (reads_state, config.asset) == (facts["discrete_state_input"], facts["asset_id"])
        assert bool(draft.get("black_slots")) == (facts["camera_layout"] == "fast")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("pi05_droid", "gs://openpi-assets/checkpoints/pi05_droid"),
        ("pi05_droid", "~/.cache/openpi/openpi-assets/checkpoints/pi05_droid/params/"),
        (
            "pi0_droid_jointpos_polaris",
            "gs://openpi-assets/checkpoints/polaris/pi0_droid_jointpos_polaris/",
        ),
    ],
)
def test_a_released_url_implies_its_config_and_rate(name, source):
    draft, config = preset(name, source)
    assert (config, draft.get("control_hz")) == (PRESETS.configs[name], 15)


@pytest.mark.parametrize("source", ["gs://openpi-assets/checkpoints/pi05_base", "runs/pi05_droid"])
def test_no_other_path_implies_one(source):
    with pytest.raises(SetupError, match="--config"):
        preset("pi05_droid", source)


def test_the_released_fast_libero_keeps_its_z_scores():
    released, _ = preset("pi0_fast_libero", "gs://openpi-assets/checkpoints/pi0_fast_libero")
    assert released.get("action_normalization") == released.get("state_normalization") == "mean_std"


@pytest.mark.parametrize(("seconds", "mode"), [(1.74e9, "mean_std"), (1.78e9, "quantiles")])
def test_a_fast_libero_fine_tune_is_dated_by_its_save(editable, seconds, mode):
    copy = editable("openpi_pi0_fast_droid")
    copy.write_recipe(action_dim=7)
    with copy.json("_CHECKPOINT_METADATA") as record:
        record["commit_timestamp_nsecs"] = int(seconds * 1e9)
    assert copy.open(config="pi0_fast_libero").recipe.state_normalization == mode


def test_a_custom_robot_is_asked_what_openpi_s_configs_differ_in(editable):
    robot = {"cameras": [{"key": "top"}], "action_horizon": 9, "relative_actions": []}
    aloha, fast = editable("openpi_pi0_aloha"), editable("openpi_pi0_fast_droid")
    for copy, size, answers in (
        (aloha, 14, {"robot_conversion": "aloha"}),
        (fast, 8, Z_SCORES),
        (editable(DROID), 8, Z_SCORES),
    ):
        known = robot | {"state_dim": size, "action_dim": size}
        known |= {"black_slots": [], "prompt_state_width": 0, "state_in_prompt": True}
        copy.write_recipe(**known)
        assert lines_asked_for(copy, config=None).keys() == answers.keys()
        copy.write_recipe(**known | answers)
        assert answers.items() <= vars(copy.open(config=None).recipe).items()


def test_a_preset_with_its_own_cameras_is_asked_about_padding(editable):
    copy, own = editable(DROID), {"cameras": [{"key": "top"}]}
    copy.write_recipe(**own)
    answer = lines_asked_for(copy)
    assert answer == {"prompt_state_width": 0}
    copy.write_recipe(**own | answer)
    assert copy.open().recipe.cameras[0].key == "top"


def test_a_date_that_leaves_a_preset_in_doubt_is_a_question(editable):
    aloha, fast = editable("openpi_pi0_aloha"), editable("openpi_pi0_fast_droid")
    with aloha.json("_CHECKPOINT_METADATA") as record:
        record["commit_timestamp_nsecs"] = int(1.745e18)  # April 2025
    assert lines_asked_for(aloha) == {"robot_conversion": "aloha"}
    (fast.folder / "_CHECKPOINT_METADATA").unlink()
    assert lines_asked_for(fast, config="pi0_fast_libero").keys() == Z_SCORES.keys()


def test_a_lora_of_another_rank_is_asked_its_scale(editable, monkeypatch):
    copy = editable("openpi_pi0_libero_lora")
    monkeypatch.setattr(jax_names, "_OPENPI_RANKS", {copy.open().sizes.language.width: 16})
    assert lines_asked_for(copy) == {"lora_scale": 1}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d["norm_stats"].update(action=d["norm_stats"].pop("actions")), "'action', 'st"),
        (lambda d: d.update(d.pop("norm_stats")), "'actions', 'state'"),
    ],
)
def test_statistics_under_other_keys_are_named(editable, edit, cause):
    copy = editable(DROID)
    with copy.json("assets/droid/norm_stats.json") as document:
        edit(document)
    with pytest.raises(SetupError, match=rf"its keys are \[{cause}") as refusal:
        copy.open()
    assert "raw_units" not in str(refusal.value)


def test_a_recipe_in_the_params_folder_is_read(editable):
    copy = editable(DROID)
    (copy.folder / "params/recipe.json").write_text('{"control_hz": 7}')
    assert copy.open().recipe.control_hz == 7


def test_a_custom_robot_is_asked_what_its_prompt_held(editable):
    copy, prompts = editable(DROID), {}
    robot = {"cameras": [{"key": "top"}], "state_dim": 8, "action_dim": 8, "action_horizon": 9}
    robot |= {"relative_actions": []} | dict.fromkeys(Z_SCORES, "quantiles")
    for answer in ({"state_in_prompt": True}, {"prompt_state_width": 0}):
        copy.write_recipe(**robot)
        with pytest.raises(SetupError, match=next(iter(answer))):
            copy.open(config=None)
        robot |= answer
    for size, width in ((8, 32), (32, 0), (8, 0)):
        copy.write_recipe(**robot | {"state_dim": size, "prompt_state_width": width})
        item = copy.open(config=None).transforms().prepare([], np.zeros(size, np.float32), "go")
        prompts[size, width] = item.tokens.tolist()
    assert prompts[8, 32] == prompts[32, 0] != prompts[8, 0]


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        (DROID, None, "fit these weights are pi05_droid, pi05_full_droid_finetune, pi05_droid_f"),
        ("openpi_pi0_libero_lora", None, r"are pi0_libero_low_mem_finetune\. .*cameras, state_dim"),
        (DROID, "paligemma_vq_droid", "no preset for the config 'paligemma_vq_droid'"),
        (DROID, "pi0_droid", "is for pi0; the weights are pi05"),
        (LIBERO, "pi05_aloha", "has 8 state dimensions, but state_dim is 14"),
        ("openpi_pi0_aloha", "pi0_droid", "has 14 state dimensions, but state_dim is 8"),
        ("openpi_pi0_aloha_pytorch", "pi0_libero_low_mem_finetune", "converter drops them"),
        ("lerobot_pi0", "pi0_aloha", "for openpi checkpoints"),
    ],
)
def test_a_missing_or_wrong_config_is_refused(editable, name, config, cause):
    with pytest.raises(SetupError, match=cause):
        editable(name).open(config=config)


def test_a_conversion_with_another_horizon_casts_doubt_on_the_config(editable):
    copy = editable("openpi_pi05_droid_pytorch")  # velocities, where this config adds the state
    assert lines_asked_for(copy, config="pi05_full_droid_finetune") == {"action_horizon": 16}


def test_a_released_checkpoint_refuses_a_config_with_other_actions():
    def apply(name):
        draft = Draft()
        draft.override("openpi_config", name, "the test")
        url = "gs://openpi-assets/checkpoints/pi05_droid"
        return apply_presets(url, Weights("pi05", False, 32), (), draft, saved_at=1.78e9)

    assert not apply("pi05_droid_finetune").relative_joints
    with pytest.raises(SetupError, match="released pi05_droid, whose actions mean something else"):
        apply("pi05_full_droid_finetune")


def test_statistics_that_contradict_a_presets_relative_actions_are_a_question(editable):
    copy = editable("openpi_pi0_aloha")
    mask = list(copy.open().recipe.relative_actions)
    assert lines_asked_for(copy, config="pi0_aloha_sim") == {"relative_actions": mask}
    with copy.json("assets/trossen/norm_stats.json") as document:
        document["norm_stats"]["actions"] = document["norm_stats"]["state"]
    assert not copy.open(config="pi0_aloha_sim").recipe.relative_actions
    copy.write_recipe(**lines_asked_for(copy))
    assert not copy.open().recipe.relative_actions


def test_pytorch_weights_beside_jax_ones_must_be_their_conversion(editable):
    copy, converted = editable(DROID), reference.checkpoint("openpi_pi05_droid_pytorch")
    shutil.copy(converted / "model.safetensors", copy.folder)
    with pytest.raises(SetupError, match="both JAX weights"):
        copy.open()
    shutil.copy(converted / "config.json", copy.folder)
    assert copy.open().origins["rope_frequencies"] == "preset from JAX"


def test_a_conversion_that_dropped_its_adapters_is_refused(editable):
    copy = editable("openpi_pi0_aloha_pytorch")
    with copy.json() as config:
        config["paligemma_variant"] = "gemma_2b_lora"
    with pytest.raises(SetupError, match="converter drops the adapters"):
        copy.open()


def test_only_pytorch_training_in_bfloat16_rounds_the_rope_table(editable):
    copy = editable("openpi_pi0_aloha_pytorch")
    assert copy.open().recipe.rope_frequencies == "exact"
    (copy.folder / "config.json").unlink()
    (copy.folder / "metadata.pt").write_bytes(b"a pickle, which must stay unread")
    assert copy.open().recipe.rope_frequencies == "bfloat16"
    with copy.tensors() as tensors:
        tensors.update({name: tensor.float() for name, tensor in tensors.items()})
    assert copy.open().recipe.rope_frequencies == "exact"


def test_statistics_are_found_or_asked_for(editable, tmp_path):
    copy = editable(LIBERO)
    expected, assets = copy.open().recipe, copy.folder / "assets"
    (file,) = assets.rglob("norm_stats.json")
    shutil.copytree(reference.checkpoint(DROID) / "assets/droid", assets / "droid")
    assert copy.open().recipe == expected, "the config's asset id chooses"
    file = file.rename(assets / "norm_stats.json")
    with pytest.raises(SetupError, match=f"--norm-stats: one of .*droid/norm_stats.json, {file}"):
        copy.open()
    shutil.copy(file, assets / "droid")
    assert copy.open().recipe == expected, "two that are equal are one"
    moved = shutil.move(assets, tmp_path / "elsewhere")
    with pytest.raises(SetupError, match=r"no norm_stats\.json.*--norm-stats"):
        copy.open()
    assert copy.open(norm_stats=moved).recipe == expected

    own = {key: asdict(expected)[key] for key in ("state_statistics", "action_statistics")}
    copy.write_recipe(**own)
    assert copy.open(norm_stats=moved).recipe == expected, "the recipe and the file agree"
    with pytest.raises(SetupError, match="the recipe has other state statistics"):
        copy.open(norm_stats=reference.checkpoint(DROID) / "assets")


def test_null_quantiles_are_never_used_and_the_mode_can_be_set(editable):
    copy = editable(DROID)
    with copy.json("assets/droid/norm_stats.json") as document:
        document["norm_stats"]["actions"] |= {"q01": None, "q99": None}
    with pytest.raises(SetupError, match=r"no quantiles for the action.*mean_std"):
        copy.open()
    copy.write_recipe(action_normalization="mean_std")
    checkpoint, stored = copy.open(), document["norm_stats"]["actions"]
    item = reference.cases(DROID)["basic"].prepare(checkpoint.transforms())
    actions = checkpoint.transforms().finish(item, np.ones((15, 32), np.float32))
    np.testing.assert_allclose(actions[0], np.add(stored["mean"], stored["std"])[:8], atol=1e-5)
    assert "set by" in checkpoint.origins["action_normalization"]


def test_the_documented_recipe_describes_a_custom_robot(editable):
    page = (reference.DATA.parents[1] / "docs/from-openpi.md").read_text("utf-8")
    copy = editable(LIBERO)
    (copy.folder / "recipe.json").write_text(re.search(r"```json\n(.*?)```", page, re.S)[1])
    checkpoint = copy.open(config=None)
    transforms, case = checkpoint.transforms(), reference.cases(LIBERO)["basic"]
    item = transforms.prepare([*case.images.values()], case.state, case.prompt, seed=0)
    model, _ = checkpoint.load_model(torch.device("cpu"), torch.float32)
    assert transforms.finish(item, Sampler(model, checkpoint.recipe).sample(item)).shape == (20, 7)


def test_paths_as_people_type_them(editable):
    copy = editable(DROID)
    step = copy.folder.rename(copy.folder.with_name("30000"))
    for typed in (f"{step}/", f"{step}/params"):
        assert open_checkpoint(typed, **reference.extras(DROID)).folder == step
    with pytest.raises(SetupError, match=f"choose one of {step}$"):
        open_checkpoint(str(step.parent))


def test_an_empty_prompt_is_the_configs_default(editable):
    transforms = editable("openpi_pi0_aloha").open(config="pi0_aloha_towel").transforms()
    state = np.zeros(14, np.float32)
    tokens = [
        transforms.prepare([], state, p).tokens.tolist() for p in ("", "fold the towel", "go")
    ]
    assert tokens[0] == tokens[1] != tokens[2]


def test_padded_statistics_do_not_let_a_state_of_the_wrong_size_through():
    with pytest.raises(ObservationError, match="9 values, expected 8"):
        reference.open_reference(DROID).transforms().prepare([], np.zeros(9, np.float32), "go")


@pytest.mark.parametrize("name", CONVERSIONS)
def test_aloha_commands_convert_back_exactly(name):
    actions, aloha = np.random.default_rng(0).normal(size=(5, 14)), CONVERSIONS[name]
    np.testing.assert_allclose(aloha.actions_to_model(aloha.actions_to_robot(actions)), actions)


def test_the_early_aloha_gripper_spans_its_measured_angles():
    commands = CONVERSIONS["aloha_before_july_2025"].actions_to_robot(np.outer([0, 1], np.ones(14)))
    np.testing.assert_allclose(commands[:, 6] * (1.4910 + 0.6213) - 0.6213, [0.4, 1.5])


def test_rtc_is_continuous_through_alohas_conversions_and_delta_joints(make_policy, serve):
    """The state moves between the requests, so a leftover in model units would be wrong."""
    name = "openpi_pi0_aloha"
    case, jumps = reference.cases(name)["basic"], {}
    with serve(make_policy(name)) as server, wire.open_stream(server.address) as stream:
        first = wire.actions_of(stream.ask(wire.request_for(case)))
        for guided in (False, True):
            moved = replace(case, state=case.state + 0.3, expected={"noise": case.noise[::-1]})
            request = wire.request_for(moved)
            if guided:
                write_matrix(request.leftover.actions, first[20:])
                request.leftover.delay_steps = 5
            second = wire.actions_of(stream.ask(request))
            jumps[guided] = np.abs(second[:5] - first[20:25]).mean(0)
    assert (jumps[True] < 0.25 * jumps[False] + 1e-6).all()


@needs_real_files
@pytest.mark.parametrize(
    ("folder", "config", "sizes", "cause"),
    [
        ("libero-unpadded", "pi05_libero", {}, None),
        ("robotwin-padded", "pi0_aloha", {}, None),
        ("robotwin-padded", "pi0_droid", {}, "14 state dimensions"),
        ("humanoid-mixed-width", "pi05_aloha", {}, "24 state dimensions"),
        ("humanoid-mixed-width", "pi05_libero", {"state_dim": 24, "action_dim": 24}, None),
        ("null-quantiles", "pi05_libero", {"state_dim": 7}, "no quantiles"),
        ("null-quantiles", "pi0_libero", {"state_dim": 7}, None),
    ],
)
def test_real_statistics_are_read_or_refused(folder, config, sizes, cause):
    (draft, _), file = preset(config), REAL_FILES / f"openpi-norm-{folder}/norm_stats.json"
    for name, size in sizes.items():
        draft.override(name, size, "the test")
    if cause:
        with pytest.raises(SetupError, match=cause):
            norm_stats.fit_to_robot(draft, file, norm_stats.read(file, draft))
        return
    norm_stats.fit_to_robot(draft, file, norm_stats.read(file, draft))
    recipe, stored = draft.finish(), json.loads(file.read_bytes())["norm_stats"]
    assert list(recipe.state_statistics.std) == stored["state"]["std"][: recipe.state_dim]
    assert list(recipe.action_statistics.mean) == stored["actions"]["mean"][: recipe.action_dim]


@needs_real_files
@pytest.mark.parametrize(
    ("folder", "is_absolute"),
    [("null-quantiles", True), ("ur5", False), ("degrees", False), ("libero-unpadded", False)],
)
def test_real_statistics_show_whether_actions_are_positions(editable, folder, is_absolute):
    copy, file = editable("openpi_pi0_libero_lora"), REAL_FILES / f"openpi-norm-{folder}"
    stored = json.loads((file / "norm_stats.json").read_bytes())["norm_stats"]
    copy.write_recipe(state_dim=len(stored["state"]["mean"]))
    if is_absolute:
        assert "relative_actions" in lines_asked_for(copy, norm_stats=file)
    else:
        assert any(copy.open(norm_stats=file).recipe.relative_actions)


@needs_real_files
def test_the_real_converters_config_is_not_mistaken_for_a_recipe(editable):
    copy = editable("openpi_pi05_droid_pytorch")
    shutil.copyfile(REAL_FILES / "openpi-converted-pi05/config.json", copy.folder / "config.json")
    with pytest.raises(SetupError, match=r"horizon is 10, but this config's is 15.*--config"):
        copy.open()
    copy.write_recipe(action_horizon=15)
    assert copy.open().recipe.action_horizon == 15
    with pytest.raises(SetupError, match="--config"):
        copy.open(config=None)
