"""Finding a checkpoint and its tokenizer: on disk, in a cache, or by download."""

import hashlib
import http.client
import logging
import os
import re
import shutil
import tempfile
import urllib.request
from pathlib import Path

import huggingface_hub

from pi0_model import tokenizer
from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

PALIGEMMA_URL = "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model"
PALIGEMMA_REPO = "google/paligemma-3b-pt-224"

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?")
# The checkpoint itself, a step's folder, a run's checkpoints folder, and a run's folder.
_BELOW = (".", "pretrained_model", "last/pretrained_model", "checkpoints/last/pretrained_model")


def find_checkpoint(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file() and path.name in ("config.json", "model.safetensors"):
        path = path.parent
    if not path.exists():
        if not (hub := _HUB_ID.fullmatch(source)):
            raise SetupError(f"the checkpoint {source!r} is neither a folder nor a Hub id")
        path = _download_from_hub(source, hub["repo"], hub["revision"])
    for below in _BELOW:
        if any(
            (path / below / name).is_file() for name in ("config.json", "pi0_serve_1.safetensors")
        ):
            return path / below
    if (path / "params").is_dir():
        raise SetupError(f"{path} is an openpi checkpoint; this version reads only LeRobot's")
    steps = sorted(path.glob("*/pretrained_model")) + sorted(path.glob("*/*/pretrained_model"))
    hint = f"; choose one of {', '.join(map(str, steps))}" if steps else ""
    raise SetupError(f"{path} is not a checkpoint folder: it has no config.json{hint}")


def _download_from_hub(source: str, repo: str, revision: str | None) -> Path:
    log.info("fetching %s from the Hugging Face Hub, or its cache", source)
    try:
        folder = huggingface_hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=["*.json", "*.safetensors", "*.model"],
            # A training run's repository also holds every step and its optimiser.
            ignore_patterns=["checkpoints/*", "*training_state/*"],
        )
    except Exception as error:  # the Hub client also lets its HTTP library's errors through
        raise SetupError(
            f"the checkpoint {source!r} is not a folder here, and the Hugging Face Hub did not "
            f"give it (a private repository needs HF_TOKEN): {' '.join(str(error).split())}"
        ) from error
    return Path(folder)


def find_tokenizer(given: str | None, folder: Path, trained_with: str | None) -> Path:
    if given is not None:
        return _download(given) if re.match("https?://", given) else Path(given).expanduser()
    for place in (folder / "tokenizer", folder / (trained_with or "."), folder):
        if file := tokenizer.file_in(place):
            return file
    if trained_with and not re.search("paligemma", trained_with, re.IGNORECASE):
        raise SetupError(
            f"the checkpoint was trained with the tokenizer {trained_with!r}, which it does not "
            "hold; pass that tokenizer's folder as --tokenizer"
        )
    for name in tokenizer.FILE_NAMES:  # LeRobot's users have it already
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(PALIGEMMA_REPO, name), str):
            return Path(cached)
    return _download(PALIGEMMA_URL)


def _download(url: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pi0-serve"
    target = cache / f"tokenizer-{hashlib.sha256(url.encode()).hexdigest()[:16]}.model"
    if target.exists():
        return target
    try:
        if huggingface_hub.is_offline_mode():
            raise SetupError("HF_HUB_OFFLINE is set")
        log.info("downloading the tokenizer from %s", url)
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch) / target.name
            with urllib.request.urlopen(url, timeout=20) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise SetupError("the download was cut short")
            tokenizer.load_tokenizer(partial)  # a proxy's error page must not enter the cache
            partial.replace(target)
    except (OSError, http.client.HTTPException, SetupError) as error:
        raise SetupError(
            f"cannot download the tokenizer ({error}). On a machine with a network, fetch {url} "
            "(it needs no account), copy it here and pass --tokenizer FILE"
        ) from error
    return target
