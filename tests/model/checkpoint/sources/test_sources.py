"""Finding checkpoints and tokenizers. Downloads come from stand-ins on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub.constants
import pytest

from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.sources import locate as sources
from pi0_model.checkpoint.sources import tokenizers
from pi0_model.errors import ObservationError, SetupError
from pi0_model.transforms import Transforms
from pi0_model.transforms.tokenizer import load_tokenizer
from testkit import reference
from testkit.server_process import COMMAND
from tests.model.checkpoint.sources.test_gcs import files_in

HF_TOKENIZER = reference.DATA / "tokenizer" / "hf"
COMMIT = "a" * 40


class StandIn(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = self.server.pages.get(self.path.partition("?")[0])
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"") + self.server.withheld))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.pages, server.fetched, server.withheld = {}, [], 0
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(tokenizers, "PALIGEMMA_URL", f"{server.url}/paligemma_tokenizer.model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path / "openpi"))
    yield server
    server.shutdown()
    server.server_close()


def test_the_tokenizer_is_downloaded_once_and_then_works_offline(editable, site):
    copy = editable()
    site.pages["/paligemma_tokenizer.model"] = reference.TOKENIZER.read_bytes()
    first = copy.open(tokenizer=None).tokenizer
    site.pages.clear()
    assert copy.open(tokenizer=None).tokenizer.encode("fold") == first.encode("fold")
    assert site.fetched == ["/paligemma_tokenizer.model"]


@pytest.mark.parametrize(
    ("body", "withheld"), [(None, 0), (b"<html>Sign in</html>", 0), (reference.TOKENIZER, 9)]
)
def test_a_failed_download_says_how_to_get_it_and_caches_nothing(
    editable, site, tmp_path, body, withheld
):
    site.pages["/paligemma_tokenizer.model"] = body.read_bytes() if withheld else body
    site.withheld = withheld
    with pytest.raises(
        SetupError, match=f"fetch {site.url}/paligemma_tokenizer.model.*--tokenizer"
    ):
        editable().open(tokenizer=None)
    assert not list((tmp_path / "cache" / "pi0-serve").iterdir())


def test_a_tokenizer_in_the_checkpoint_needs_no_network(editable, site):
    copy = editable()
    shutil.copytree(HF_TOKENIZER, copy.folder / "tokenizer")
    assert copy.open(tokenizer=None).tokenizer.path.parent == copy.folder / "tokenizer"
    assert copy.open().tokenizer.path == reference.TOKENIZER
    assert not site.fetched


def test_the_tokenizer_in_openpis_cache_needs_no_network(editable, site, tmp_path):
    cached = tmp_path / "openpi/big_vision/paligemma_tokenizer.model"
    cached.parent.mkdir(parents=True)
    shutil.copy(reference.TOKENIZER, cached)
    assert editable().open(tokenizer=None).tokenizer.path == cached and not site.fetched


def test_a_custom_tokenizer_is_asked_for_not_replaced(editable, site):
    copy = editable()
    with copy.step("tokenizer_processor") as step:
        step["config"]["tokenizer_name"] = "lab/own-words"
    with pytest.raises(SetupError, match=r"lab/own-words.*--tokenizer"):
        copy.open(tokenizer=None)


def edited_tokenizer(folder, edit):
    document = json.loads((HF_TOKENIZER / "tokenizer.json").read_bytes())
    edit(document)
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return str(folder)


def test_a_vocabulary_of_another_size_is_refused(editable, tmp_path):
    larger = edited_tokenizer(tmp_path, lambda t: t["model"]["vocab"].update(surplus=1280))
    with pytest.raises(SetupError, match=r"vocabulary of 1281.*1280"):
        editable().open(tokenizer=larger)


def test_added_tokens_do_not_count_and_never_reach_the_model(editable, tmp_path, case):
    def add(document):
        document["added_tokens"] += [
            document["added_tokens"][0] | {"id": 1280, "content": "<image>"},
            document["added_tokens"][0] | {"id": 1281, "content": "<mine>", "special": False},
        ]
        document["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}

    checkpoint = editable().open(tokenizer=edited_tokenizer(tmp_path, add))
    text = "<bos>fold <image> towel<eos>"
    tokens = checkpoint.tokenizer.encode(text)
    assert tokens == load_tokenizer(reference.TOKENIZER).encode(text)
    assert tokens[0] == 2 and not {1, 2, 1280} & set(tokens[1:])
    with pytest.raises(ObservationError, match="added token"):
        Transforms(checkpoint.recipe, checkpoint.sizes, checkpoint.tokenizer).prepare(
            [], case.state, "<mine>"
        )


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "run/checkpoints/002000/pretrained_model"
    shutil.copytree(reference.checkpoint("lerobot_pi0"), folder)
    with pytest.raises(SetupError, match=f"choose one of {folder}"):
        sources.find_checkpoint("~/run")
    (tmp_path / "run/checkpoints/last").symlink_to("002000")
    for typed in ("~/run/", "~/run/checkpoints/002000", f"{folder}/model.safetensors"):
        assert sources.find_checkpoint(typed).resolve() == folder
    with pytest.raises(SetupError, match="neither a folder nor a Hub id"):
        sources.find_checkpoint("~/nowhere")
    with pytest.raises(SetupError, match="'https://host/run' is neither"):
        sources.find_checkpoint("https://user:password@host/run?signature=1")


@pytest.mark.parametrize("place", ["", "checkpoints", "checkpoints/last"])
def test_a_recipe_above_the_weights_is_read(tmp_path, place):
    folder = tmp_path / "checkpoints/last/pretrained_model"
    shutil.copytree(reference.checkpoint("lerobot_pi0"), folder)
    (file := tmp_path / place / "recipe.json").write_text('{"control_hz": 7}')
    assert open_checkpoint(tmp_path, tokenizer=Path(reference.TOKENIZER)).recipe.control_hz == 7

    (folder / "recipe.json").write_text('{"control_hz": 9, "num_steps": 3}')
    with pytest.raises(SetupError, match="keep one"):
        open_checkpoint(tmp_path, tokenizer=reference.TOKENIZER)
    recipe = open_checkpoint(tmp_path, tokenizer=reference.TOKENIZER, recipe_file=str(file)).recipe
    assert (recipe.control_hz, recipe.num_steps) == (7, 3)


def test_a_hub_id_is_downloaded_and_then_works_offline(site, tmp_path):
    files = {path.name: path.read_bytes() for path in reference.checkpoint("lerobot_pi0").iterdir()}
    files["checkpoints/002000/training_state/optimizer_state.safetensors"] = b"large"
    step = files_in(reference.checkpoint("openpi_pi05_droid"))
    files |= {f"jax/29999/{name}": body for name, body in step.items()}
    about = {"id": "lab/towel", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    tree = [{"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in files.items()]
    site.pages |= {f"/lab/towel/resolve/{COMMIT}/{name}": body for name, body in files.items()}
    for page in ("", "/revision/main"):
        site.pages[f"/api/models/lab/towel{page}"] = json.dumps(about).encode()
    site.pages[f"/api/models/lab/towel/tree/{COMMIT}"] = json.dumps(tree).encode()

    def check(hub_id, offline, *more):
        hub = {"HF_ENDPOINT": site.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        hub["HF_HUB_ETAG_TIMEOUT"] = "10"  # a caller's own may be more than a plain socket takes
        flags = ["--check", "--checkpoint", hub_id, "--tokenizer", reference.TOKENIZER]
        return subprocess.run(
            [*COMMAND, *flags, *more], env=os.environ | hub, capture_output=True, text=True
        )

    online = check("lab/towel", offline="0")
    assert online.returncode == 0, online.stderr
    assert not [path for path in site.fetched if "optimizer" in path]
    assert check("lab/towel@main", offline="1").stdout == online.stdout
    assert "choose one of lab/towel:jax/29999" in check("lab/towel:jax", "0").stderr
    assert check("lab/towel:jax/29999", "0", "--config", "pi05_droid").returncode == 0
    unknown = check("lab/unknown", offline="0")
    assert unknown.returncode == 1
    assert "not a folder here" in unknown.stderr and "Traceback" not in unknown.stderr
