"""Finding a checkpoint and its tokenizer: on disk, in a cache, or by download."""

import hashlib
import http.client
import logging
import os
import re
import shutil
import tempfile
import urllib.request
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from pi0_model.errors import SetupError
from pi0_model.transforms import tokenizer

log = logging.getLogger(__name__)

PALIGEMMA_URL = "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model"
PALIGEMMA_REPO = "google/paligemma-3b-pt-224"

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>[^:]+))?(:(?P<folder>\w[\w./-]*))?")
DEMO = Path(__file__).parents[1] / "demo"
SAVED_WEIGHTS = "pi0_serve_1.safetensors"  # ours; the number is the format's version

LIVE, AVERAGED = "pretrained_model", "pretrained_model_ema"  # in a step's folder from LeRobot

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", SAVED_WEIGHTS)
_MARKERS = ("config.json", *_WEIGHTS, "params/_METADATA")
_HUB_FILES = (
    *("*.json", "*.safetensors", "*.model", "params/*", "*_METADATA"),
    *("*[Rr]ecipe*", "*pytorch_model_fsdp_0/.metadata"),  # only so that errors can name them
)
_STEPS_BELOW = ("", "last", "checkpoints/last")  # a step's folder, a run's checkpoints, and a run's
# What editors, browsers and people make of the name recipe.json.
_NEARLY_A_RECIPE = re.compile(
    r"\s*recipes?\s*(\(\d+\))?(\.(json[c5]?|txt|rtf|ya?ml|toml))*[\s.]*", re.IGNORECASE
)


def find_checkpoint(source: str, bucket_credentials: str = "anon") -> Path:
    return locate(source, bucket_credentials)[-1]


def locate(source: str | Path, bucket_credentials: str) -> list[Path]:
    """The folders from the one that `source` names down to the one that holds the checkpoint."""
    source, path = str(source), Path(source).expanduser()
    if path.is_file() or (path.name == "params" and (path / "_METADATA").exists()):
        path = (
            path.parent if path.name in (*_MARKERS, "params", "adapter_model.safetensors") else path
        )
    where = f"{path}/"
    if source == "demo" and not _down_to_checkpoint(path):
        return [DEMO]
    if source.startswith("gs://"):
        from pi0_model.checkpoint.sources import gcs  # its libraries take a second to import

        path = gcs.download(source, bucket_credentials, _cache(), partial(_check_listing, source))
    elif not path.exists():
        if not (hub := HUB_ID.fullmatch(source)):
            raise SetupError(f"the checkpoint {_shown(source)!r} is neither a folder nor a Hub id")
        inside = f"{hub['folder'].rstrip('/')}/" if hub["folder"] else ""
        # A training run's repository also holds every step and its optimiser.
        path = _from_hub(
            f"the checkpoint {source!r}",
            hub,
            allow_patterns=[inside + pattern for pattern in _HUB_FILES],
            ignore_patterns=[f"{inside}checkpoints/*", "*training_state/*", "*train_state/*"],
        )
        where = f"{source.partition(':')[0]}:{inside}"
    if found := _down_to_checkpoint(path):
        if found[-1] != path.absolute():
            log.info("%s leads to %s", _shown(source), found[-1])
        return found
    files = (
        f for stars in ("*", "*/*", "*/*/*") for m in _MARKERS for f in path.glob(f"{stars}/{m}")
    )
    raise _not_a_checkpoint(where, [file.relative_to(path).as_posix() for file in files])


def find_recipe(above: list[Path], folder: Path, given: Path | None) -> Path | None:
    """A recipe.json from the named folder down to the weights, other than the given one."""
    places = [folder / "params", folder, *above]
    if folder.name == AVERAGED and not (folder / "recipe.json").exists():
        places.append(folder.with_name(LIVE))  # the same policy, with other weights
    files = [
        file
        for place in places
        for file in sorted({place / "recipe.json", *place.glob("*")})  # it may not be listable
        if _NEARLY_A_RECIPE.fullmatch(file.name)
        and file.is_file()
        and not (given and file.resolve() == given.resolve())
    ]
    if misnamed := [file for file in files if file.name != "recipe.json"]:
        raise SetupError(
            f"{str(misnamed[0])!r} looks like a recipe, but only recipe.json is read. Rename it "
            "to that, pass it as --recipe, or move it away"
        )
    if len(files) > 1:
        raise SetupError(f"{files[0]} and {files[1]} are both this checkpoint's recipe; keep one")
    return files[0] if files else None


def _down_to_checkpoint(path: Path) -> list[Path] | None:
    """Each link is followed once, since training repoints `last` whenever it saves."""
    top = path.resolve()
    if _holds_checkpoint(top):
        return [top]
    for below in _STEPS_BELOW:
        folders = [top]
        for name in Path(below).parts:
            folders.append((folders[-1] / name).resolve())
        # LeRobot evaluates and publishes the averaged weights.
        weights = folders[-1] / (AVERAGED if (folders[-1] / AVERAGED).is_dir() else LIVE)
        if _holds_checkpoint(weights):
            return [*folders, weights.resolve()]
    return None


def _holds_checkpoint(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in _MARKERS)


def _check_listing(url: str, names: Collection[str]) -> None:
    """Before a download, since a run's folder holds many times 12 GB."""
    if not names:
        raise SetupError(f"there is nothing at {url}")
    if not any(
        below + marker in names for below in ("", f"{LIVE}/", f"{AVERAGED}/") for marker in _MARKERS
    ):
        raise _not_a_checkpoint(url.rstrip("/") + "/", names)


def _not_a_checkpoint(where: str, names: Collection[str]) -> SetupError:
    below = {n.removesuffix(f"/{m}") for n in names for m in _MARKERS if n.endswith(f"/{m}")}
    hint = f"; choose one of {', '.join(where + b for b in sorted(below))}" if below else ""
    return SetupError(
        f"{where[:-1]} is not a checkpoint folder: it has no config.json or params/_METADATA{hint}"
    )


def _from_hub(what: str, hub: re.Match[str], **patterns: Any) -> Path:
    log.info("fetching %s from the Hugging Face Hub, or its cache", what)
    try:
        folder = huggingface_hub.snapshot_download(
            hub["repo"], revision=hub["revision"], **patterns
        )
    except Exception as error:  # the Hub client also lets its HTTP library's errors through
        raise SetupError(
            f"{what} is not a folder here, and the Hugging Face Hub did not give it (a private "
            f"repository needs HF_TOKEN): {' '.join(str(error).split())}"
        ) from error
    return Path(folder, hub["folder"] or "")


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
        return _from_hub(f"the action tokenizer {name!r}", hub, allow_patterns=["*.json"])
    except SetupError as error:
        raise SetupError(f"{error}. Copy it here, and {remedy}") from error


def _shown(url: str) -> str:
    """Without a password or a signature, which must not be logged."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pi0-serve"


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


def _download(url: str) -> Path:
    cache = _cache()
    target = cache / f"tokenizer-{hashlib.sha256(url.encode()).hexdigest()[:16]}.model"
    if target.exists():
        return target
    try:
        if huggingface_hub.is_offline_mode():
            raise SetupError("HF_HUB_OFFLINE is set")
        log.info("downloading the tokenizer from %s", _shown(url))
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
            f"{_shown(url)} (it needs no account), copy it here and pass --tokenizer FILE"
        ) from error
    return target
