"""The policies file, as people write and save it."""

import json
import shutil
from pathlib import Path

import pytest

from pi0_model.errors import SetupError
from pi0_server.catalog.file import read_policies
from pi0_server.settings import Settings

EXAMPLE = {
    "plié": {"checkpoint": "lab/fold-v3", "canary": {"checkpoint": "lab/fold-v4", "share": 0.1}},
    "pick": {"checkpoint": "runs/pick", "recipe": "pick.json", "tokenizer": "tokenizer.model"},
}


def read(file, **flags):
    return read_policies(file, Settings(policies=file, **flags))


def with_canary(policy, canary):
    return {"a": {"checkpoint": "x", **policy, "canary": {"checkpoint": "y", **canary}}}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "runs/pick").mkdir(parents=True)
    (tmp_path / "policies.json").write_text(json.dumps(EXAMPLE))
    return tmp_path / "policies.json"


def test_paths_start_from_the_file_and_hub_ids_stay(file):
    fold, pick = read(file).values()
    assert (fold.canary.located().checkpoint, fold.share) == ("lab/fold-v4", 0.1)
    found = pick.current.located()
    paths = [Path(path) for path in (found.checkpoint, found.recipe, found.tokenizer)]
    assert paths == [file.parent / name for name in EXAMPLE["pick"].values()]


def test_a_folder_in_the_working_directory_is_not_taken_for_one_beside_the_file(file, monkeypatch):
    (file.parent / "elsewhere/lab/fold-v3").mkdir(parents=True)
    monkeypatch.chdir(file.parent / "elsewhere")
    with pytest.raises(SetupError, match="is in the working directory"):
        read(file)["plié"].current.located()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same(file, encoding):
    clean, text = read(file), json.dumps(EXAMPLE, indent="\t", ensure_ascii=False)
    file.write_bytes(text.replace("é", "e\u0301 ").replace("\n", "\r\n").encode(encoding))
    assert read(file) == clean


def test_only_what_changes_the_policy_changes_its_source(file):
    before = read(file)
    shutil.rmtree(file.parent / "runs")  # or its name would now pass for a Hub id
    assert read(file) == before
    (file.parent / "pick.json").write_text('{"control_hz": 30}')
    after = read(file)
    assert after["plié"] == before["plié"] and after["pick"] != before["pick"]


def test_a_config_maps_swap_changes_no_path(tmp_path):
    found = []
    for name in ("policies.json", "pick.json"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    for folder in (tmp_path / "..2027_01", tmp_path / "..2027_02"):
        folder.mkdir()
        (folder / "policies.json").write_text(json.dumps(EXAMPLE))
        (folder / "pick.json").write_text("{}")
        (tmp_path / "..new").symlink_to(folder.name)
        (tmp_path / "..new").rename(tmp_path / "..data")
        found.append(read(tmp_path / "policies.json"))
        shutil.rmtree(folder)
    assert found[0] == found[1]
    assert found[1]["pick"].current.located().recipe == tmp_path / "pick.json"


def test_flags_are_defaults_and_a_canary_runs_as_its_policy_does(file):
    policy = {"num_steps": 4, "tokenizer": "t.model", "max_batch": 2, "recipe": "x.json"}
    file.write_text(json.dumps(with_canary(policy, {"share": 1, "recipe": None})))
    canary = read(file, max_batch=16, dtype="float32")["a"].canary.settings
    assert (canary.num_steps, canary.tokenizer, canary.recipe) == (4, "t.model", None)
    assert (canary.max_batch, canary.dtype) == (2, "float32")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "where the file ends"),
        ('{"a": {"checkpoint": "x"}, "b": {"check', "not valid JSON"),
        ('{"a": {"checkpoint": "x"},\n}', "line"),
        ('{"a": {"checkpoint": "x"}, "a": {"checkpoint": "y"}}', "'a' is given twice"),
        ('{"a": {"checkpoint": "x"}, "a ": {"checkpoint": "y"}}', "'a' is given twice"),
        (r'{"a": {"checkpoint": "runs\fold"}}', "must be printable text"),
        ({}, "1 to 64 policies"),
        ({str(n): {"checkpoint": "x"} for n in range(65)}, "not 65"),
        ([], "must be an object"),
        ({"checkpoint": "x"}, "must name each policy"),
        ({"a": "x"}, '\'a\' must be an object, such as {"checkpoint": "x"}'),
        ({"a": {"checkpoint": "x", "canary": "y", "share": 0.1}}, "belongs inside its canary"),
        ({"": {"checkpoint": "x"}}, "1 to 64 characters"),
        ({"a\nb": {"checkpoint": "x"}}, "name must be printable"),
        ({"a": {}}, "has no 'checkpoint'"),
        ({"a": {"checkpoint": " "}}, "must be printable text"),
        ({"a": {"checkpoint": "x", "norm-stats": "y"}}, "did you mean 'norm_stats'"),
        ({"a": {"checkpoint": "x", "device": "cuda:1"}}, "--device"),
        ({"a": {"checkpoint": "x", "num_steps": True}}, "num_steps must be a whole number"),
        ({"a": {"checkpoint": "x", "max_batch": 0}}, "max_batch: .* greater than"),
        (with_canary({}, {}), "needs a share"),
        (with_canary({}, {"share": 10}), "0.1 for 10%"),
        (with_canary({}, {"share": "10%"}), "share must be a finite number"),
        (with_canary({}, {"share": 0.1, "canary": {}}), "unknown key 'canary'"),
        (with_canary({"norm_stats": "s.json"}, {"share": 0.1}), "does not inherit 'norm_stats'"),
    ],
)
def test_a_mistake_is_named(file, text, cause):
    file.write_text(text if isinstance(text, str) else json.dumps(text))
    with pytest.raises(SetupError, match=cause):
        read(file)
