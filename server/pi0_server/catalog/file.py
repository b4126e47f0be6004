"""The policies file: a JSON object from each policy's name to its settings."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from pi0_model.checkpoint.sources.remote import HUB_ID
from pi0_model.errors import SetupError
from pi0_model.typed_json import convert, read_object, refuse_unknown
from pi0_server.policies.settings import PolicySettings, read_policy_name

MOST_POLICIES = 64

_KEYS = [key for key in PolicySettings.model_fields if key != "device"]
_FILES = ("recipe", "norm_stats")
_FILES_OR_DOWNLOADS = ("checkpoint", "base_checkpoint", "tokenizer", "action_tokenizer")
# These belong to one training run. With another's, or with none, the actions could be wrong.
_NOT_INHERITED = ("recipe", "norm_stats", "config", "base_checkpoint", "action_tokenizer")


@dataclass(frozen=True)
class Source:
    """What to load. Two sources that are equal are loaded once."""

    settings: PolicySettings  # as written, so that it stays equal when a folder is deleted
    folder: Path | None = None  # what its paths are relative to, if not the working directory
    file_digests: tuple[str | None, ...] = ()  # of its recipe and statistics

    def located(self) -> PolicySettings:
        """With the paths that its names stand for now."""
        settings, folder = self.settings, self.folder
        if folder is None:
            return settings
        paths = {
            key: _locate(name, folder, key)
            for key in _FILES_OR_DOWNLOADS
            if (name := getattr(settings, key))
        }
        if settings.bucket_credentials not in ("anon", "google_default"):
            paths["bucket_credentials"] = str(_beside(settings.bucket_credentials, folder))
        return settings.model_copy(update=paths)


class Entry(NamedTuple):
    current: Source
    canary: Source | None = None
    share: float = 0.0

    @property
    def sources(self) -> list[Source]:
        return [self.current, self.canary] if self.canary else [self.current]


def read_policies(file: Path, flags: PolicySettings) -> dict[str, Entry]:
    """`flags` gives the defaults. Raises SetupError."""
    # Not resolved, since a ConfigMap's link leads to a folder that its next change deletes.
    file = file.expanduser().absolute()
    document = read_object(file)
    if not 0 < len(document) <= MOST_POLICIES:
        raise SetupError(f"{file} must have 1 to {MOST_POLICIES} policies, not {len(document)}")
    if isinstance(document.get("checkpoint"), str):
        raise SetupError(f'{file} must name each policy, as in {{"fold": {{"checkpoint": ...}}}}')
    defaults = {key: getattr(flags, key) for key in PolicySettings.model_fields}
    entries: dict[str, Entry] = {}
    for written, values in document.items():
        try:
            name = read_policy_name(written)
        except ValueError as error:
            raise SetupError(f"{file}: {error}, not {written[:80]!r}") from None
        if name in entries:
            raise SetupError(f"{file}: the policy {name!r} is given twice")
        entries[name] = _read_entry(values, defaults, file.parent, f"{file}: {name!r}")
    return entries


def _read_entry(document: Any, defaults: dict[str, Any], folder: Path, where: str) -> Entry:
    own, canary = _read_settings(document, "canary", where)
    current = _source(defaults | own, folder, where)
    if canary is None:
        return Entry(current)
    where += ".canary"
    changes, share = _read_settings(canary, "share", where)
    if share is None or not 0 <= convert(share, float, f"{where}.share") <= 1:
        raise SetupError(f"{where} needs a share from 0 to 1, such as 0.1 for 10% of the robots")
    if unsaid := [key for key in _NOT_INHERITED if own.get(key) and key not in changes]:
        raise SetupError(
            f"{where} does not inherit {' or '.join(map(repr, unsaid))}, which may fit only the "
            "other checkpoint. Give it there too, or give null for none"
        )
    return Entry(current, _source(defaults | own | changes, folder, where), float(share))


def _read_settings(document: Any, other_key: str, where: str) -> tuple[dict[str, Any], Any]:
    """Return the settings, and the value of the one other key that may be among them."""
    if isinstance(document, str):
        example = json.dumps({"checkpoint": document[:200]}, ensure_ascii=False)
        raise SetupError(f"{where} must be an object, such as {example}")
    values: dict[str, Any] = dict(convert(document, dict[str, Any], where))
    if "device" in values:
        raise SetupError(f"{where}: all policies share one device; choose it with --device")
    if "share" in values and other_key != "share":
        raise SetupError(f"{where}: 'share' belongs inside its canary, beside that checkpoint")
    refuse_unknown(values, [*_KEYS, other_key], where)
    if "checkpoint" not in values:
        raise SetupError(f"{where} has no 'checkpoint'")
    other = values.pop(other_key, None)
    for key, value in values.items():
        kind = str | None if key in _FILES else PolicySettings.model_fields[key].annotation
        value = convert(value, kind, f"{where}.{key}")
        values[key] = value.strip() if isinstance(value, str) else value
        if isinstance(value, str) and not (values[key] and values[key].isprintable()):
            raise SetupError(f"{where}.{key} must be printable text, not {value[:200]!r}")
    return values, other


def _source(values: dict[str, Any], folder: Path, where: str) -> Source:
    files = {key: _beside(values[key], folder) for key in _FILES if values[key]}
    try:
        settings = PolicySettings.model_validate(values | files)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{where}.{problem['loc'][0]}: {problem['msg']}") from None
    return Source(settings, folder, tuple(map(_digest, files.values())))


def _digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:  # it is a folder, or loading will say what is wrong
        return None


def _beside(name: str, folder: Path) -> Path:
    return folder / os.path.expanduser(name)  # noqa: PTH111 - Path's raises for an unknown user


def _locate(name: str, folder: Path, key: str) -> str:
    if name == "demo" or re.match(r"\w+://", name):
        return name
    path = _beside(name, folder)
    if key == "tokenizer" or path.exists() or not HUB_ID.fullmatch(name):
        return str(path)
    if Path(name).exists():  # loading would take that for what was meant
        raise SetupError(f"{name!r} is in the working directory, but paths start from {folder}")
    return name
