"""Finding a checkpoint's tokenizers: on disk, in a cache, or by download."""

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

from pi0_model.checkpoint.sources.remote import HUB_ID, cache_folder, from_hub, without_secrets
from pi0_model.errors import SetupError
from pi0_model.transforms import tokenizer

log = logging.getLogger(__name__)

PALIGEMMA_URL = "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model"
PALIGEMMA_REPO = "google/paligemma-3b-pt-224"


def find_tokenizer(given: str | Path | None, folder: Path, trained_with: str | None) -> Path:
    if given is not None:
        is_url = re.match("https?://", str(given))
        return _download(str(given)) if is_url else Path(given).expanduser()
    for place in (folder / "tokenizer", folder / (trained_with or "."), folder):
        if file := tokenizer.file_in(place):
            return file
    if trained_with and not re.search("paligemma", trained_with, re.IGNORECASE):
        raise SetupError(
            f"the checkpoint was trained with the tokenizer {trained_with!r}, which it does not "
            "hold; pass that tokenizer's folder as --tokenizer"
        )
    openpi_cache = Path(os.environ.get("OPENPI_DATA_HOME") or "~/.cache/openpi").expanduser()
    if file := tokenizer.file_in(openpi_cache / "big_vision"):
        return file
    for name in tokenizer.FILE_NAMES:  # LeRobot's users have it already
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(PALIGEMMA_REPO, name), str):
            return Path(cached)
    return _download(PALIGEMMA_URL)


def find_action_tokenizer(given: str | Path | None, folder: Path, trained_with: str | None) -> Path:
    if given is None and (folder / "action_tokenizer").is_dir():
        return folder / "action_tokenizer"
    name = str(given or trained_with or "")
    if name and (path := Path(name).expanduser()).exists():
        return path
    remedy = "pass its folder as --action-tokenizer"
    if not (hub := HUB_ID.fullmatch(name)):
        raise SetupError(f"the action tokenizer {name!r} is not here; {remedy}")
    try:
        return from_hub(f"the action tokenizer {name!r}", hub, allow_patterns=["*.json"])
    except SetupError as error:
        raise SetupError(f"{error}. Copy it here, and {remedy}") from error


def _download(url: str) -> Path:
    cache = cache_folder()
    target = cache / f"tokenizer-{hashlib.sha256(url.encode()).hexdigest()[:16]}.model"
    if target.exists():
        return target
    try:
        if huggingface_hub.is_offline_mode():
            raise SetupError("HF_HUB_OFFLINE is set")
        log.info("downloading the tokenizer from %s", without_secrets(url))
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            incoming = Path(scratch) / target.name
            with urllib.request.urlopen(url, timeout=20) as response, incoming.open("wb") as file:
                shutil.copyfileobj(response, file)
                if response.length:
                    raise SetupError("the download was cut short")
            tokenizer.load_tokenizer(incoming)  # a proxy's error page must not enter the cache
            incoming.replace(target)
    except (OSError, http.client.HTTPException, SetupError) as error:
        reason = "a bad URL" if isinstance(error, http.client.InvalidURL) else error
        raise SetupError(
            f"cannot download the tokenizer ({reason}). On a machine with a network, fetch "
            f"{without_secrets(url)} (it needs no account), copy it here and pass --tokenizer FILE"
        ) from error
    return target
