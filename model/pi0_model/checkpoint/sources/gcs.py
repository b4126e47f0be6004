"""Copying a checkpoint from Google Cloud Storage into the cache, whole or not at all."""

import base64
import hashlib
import logging
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp
import filelock
import google_crc32c
from fsspec.callbacks import Callback
from fsspec.exceptions import FSTimeoutError
from gcsfs.core import GCSFileSystem

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

LISTING_SECONDS = 15.0
_STALL = aiohttp.ClientTimeout(sock_connect=15, sock_read=60)
_UNREACHABLE = (aiohttp.ClientConnectionError, aiohttp.ClientHttpProxyError, FSTimeoutError)
_STREAMS, _REPORT_SECONDS = 8, 5.0
_ONLY_FOR_TRAINING = re.compile(r"(.*/)?(train_state/.*|training_state/.*|optimizer\.pt)")


def download(
    url: str, credentials: str, cache: Path, check: Callable[[Collection[str]], None]
) -> Path:
    """`check` sees the file names first. A folder that has changed gets a new cache entry."""
    if credentials not in ("anon", "google_default") and not os.path.isfile(credentials):  # noqa: PTH113
        raise SetupError("--bucket-credentials must be anon, google_default or the path of a file")
    prefix = url.removeprefix("gs://").strip("/").removesuffix("/params") + "/"
    versions = cache / "gs" / f"{Path(prefix).name}-{_digest(prefix)}"
    try:
        bucket = GCSFileSystem(
            token=credentials,
            version_aware=True,
            requests_timeout=_STALL,
            skip_instance_cache=True,
            session_kwargs={"trust_env": True},  # HTTPS_PROXY and NO_PROXY
        )
        listing = bucket.find(prefix, detail=True, timeout=LISTING_SECONDS)
    except Exception as error:  # gcsfs lets its HTTP and credential libraries' errors through
        reason = f"{type(error).__name__}: {error}"
        if cached := list(versions.glob("version-*")):
            log.warning("cannot list %s (%s); using the copy in the cache", url, reason)
            return max(cached, key=lambda entry: entry.stat().st_mtime)
        remedy = (
            "Check the network, and HTTPS_PROXY if it needs a proxy"
            if isinstance(error, _UNREACHABLE)
            else "A private bucket needs --bucket-credentials"
        )
        raise SetupError(f"cannot list {url} ({reason}). {remedy}") from error
    files = {
        name.removeprefix(prefix): entry
        for name, entry in sorted(listing.items())
        if name.startswith(prefix)
        and entry["type"] == "file"
        and not name.endswith("/")
        and not _ONLY_FOR_TRAINING.fullmatch(name.removeprefix(prefix))
    }
    check(files)
    if odd := [name for name in files if {"", ".", ".."} & {*name.split("/")}]:
        raise SetupError(f"{url} holds the object {odd[0]!r}, which is no path inside it")
    version = _digest([(name, f["size"], f.get("generation")) for name, f in files.items()])
    target, partial = versions / f"version-{version}", versions / f"partial-{version}"
    try:
        if not target.exists():
            versions.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(versions / "lock"):  # replicas may share one cache
                if not target.exists():
                    for abandoned in set(versions.glob("partial-*")) - {partial}:
                        shutil.rmtree(abandoned)
                    _fetch(bucket, files, partial, _Progress(url, files))
                    partial.replace(target)
    except Exception as error:
        raise SetupError(f"cannot download {url}: {type(error).__name__}: {error}") from error
    return target


def _fetch(bucket: GCSFileSystem, files: dict[str, Any], folder: Path, progress: Callback) -> None:
    def fetch(name: str) -> None:
        """A whole file from an interrupted download is kept."""
        entry, file = files[name], folder / name
        if file.exists():
            progress.relative_update(entry["size"])
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        incoming = file.with_name(f"{file.name}.incoming")
        # By generation, so that a checkpoint saved again meanwhile cannot mix with this one.
        source = f"{entry['name']}#{entry['generation']}"
        bucket.get_file(source, str(incoming), callback=progress, concurrency=1)
        if _crc32c(incoming) != entry["crc32c"]:
            raise OSError(f"{name} does not match its checksum")
        incoming.replace(file)

    with ThreadPoolExecutor(_STREAMS) as threads:
        list(threads.map(fetch, files))


def _crc32c(file: Path) -> str:
    checksum = google_crc32c.Checksum()
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()


class _Progress(Callback):  # type: ignore[misc]
    def __init__(self, url: str, files: dict[str, Any]) -> None:
        super().__init__()
        self._url, self._total = url, sum(entry["size"] for entry in files.values())
        self._done, self._next_report, self._lock = 0, 0.0, threading.Lock()

    def relative_update(self, inc: int = 1) -> None:
        with self._lock:
            self._done += inc
            if time.monotonic() >= self._next_report or self._done == self._total:
                self._next_report = time.monotonic() + _REPORT_SECONDS
                share, gigabytes = 100 * self._done / max(self._total, 1), self._total / 1e9
                log.info("downloading %s: %d%% of %.1f GB", self._url, share, gigabytes)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
