"""What all downloads share: Hub ids, the cache, and URLs that are fit for a log."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>[^:]+))?(:(?P<folder>\w[\w./-]*))?")


def from_hub(what: str, hub: re.Match[str], **patterns: Any) -> Path:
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


def without_secrets(url: str) -> str:
    """Without a password or a signature, which must not be logged."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pi0-serve"
