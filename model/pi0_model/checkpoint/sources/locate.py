"""Finding a checkpoint's folder, on disk or by download, and the recipe file that goes with it."""

import logging
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from pi0_model.checkpoint.sources.remote import HUB_ID, cache_folder, from_hub, without_secrets
from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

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

        path = gcs.download(
            source, bucket_credentials, cache_folder(), partial(_check_listing, source)
        )
    elif not path.exists():
        if not (hub := HUB_ID.fullmatch(source)):
            raise SetupError(
                f"the checkpoint {without_secrets(source)!r} is neither a folder nor a Hub id"
            )
        inside = f"{hub['folder'].rstrip('/')}/" if hub["folder"] else ""
        # A training run's repository also holds every step and its optimiser.
        path = from_hub(
            f"the checkpoint {source!r}",
            hub,
            allow_patterns=[inside + pattern for pattern in _HUB_FILES],
            ignore_patterns=[f"{inside}checkpoints/*", "*training_state/*", "*train_state/*"],
        )
        where = f"{source.partition(':')[0]}:{inside}"
    if found := _down_to_checkpoint(path):
        if found[-1] != path.absolute():
            log.info("%s leads to %s", without_secrets(source), found[-1])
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
