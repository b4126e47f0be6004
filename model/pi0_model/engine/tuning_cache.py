"""Tuned plans on disk, beside the compiled code, so that a restart does not tune again."""

import hashlib
import logging
import uuid
from contextlib import suppress
from pathlib import Path

import torch

import pi0_model
from pi0_model.backends.backend import Target
from pi0_model.engine.buckets import Buckets
from pi0_model.engine.plan import Plan
from pi0_model.recipe import Recipe

log = logging.getLogger(__name__)


class TuningCache:
    """The file for one untuned plan on this machine. Its first line is a checksum.

    `in_memory` comes first, so that the engines of one process agree whatever becomes of the file.
    """

    def __init__(
        self,
        untuned: Plan,
        target: Target,
        recipe: Recipe,
        buckets: Buckets,
        in_memory: dict[str, Plan],
    ) -> None:
        self._in_memory = in_memory
        work = (
            *(untuned, target.sizes, target.dtype, buckets, buckets.usual(recipe)),
            *(recipe.image_size, recipe.black_slots, recipe.action_horizon),
            *(recipe.rtc_mode, recipe.max_decoding_steps),
        )
        self._key = _digest(repr((work, _machine(target), _source_code())))

    def load(self) -> Plan | None:
        if self._key in self._in_memory:
            return self._in_memory[self._key]
        try:
            checksum, _, text = self._path().read_text().partition("\n")
        except (OSError, UnicodeError):
            return None
        if checksum != _digest(self._key + text):
            return None
        return self._in_memory.setdefault(self._key, Plan.from_json(text))

    def save(self, tuned: Plan) -> None:
        self._in_memory[self._key], text = tuned, tuned.to_json()
        try:
            path = self._path()
            path.parent.mkdir(exist_ok=True)
            partial = path.with_suffix(f".{uuid.uuid4().hex}")  # replicas may share the folder
            partial.write_text(f"{_digest(self._key + text)}\n{text}")
            partial.replace(path)
        except OSError as error:
            log.warning("the next start will tune again, since this one cannot save: %s", error)

    def forget(self) -> None:
        self._in_memory.pop(self._key, None)
        with suppress(OSError):
            self._path().unlink()

    def _path(self) -> Path:
        from torch._inductor.runtime.cache_dir_utils import cache_dir  # slow to import

        return Path(cache_dir(), "pi0-tuning", self._key)


def _machine(target: Target) -> tuple[object, ...]:
    if not target.on_gpu:
        return torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    import triton

    gpu = torch.cuda.get_device_properties(target.device)
    libraries = torch.__version__, torch.version.cuda, triton.__version__
    return *libraries, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count


def _source_code() -> list[bytes]:
    """A version number would not change with a checkout's edits."""
    return [path.read_bytes() for path in sorted(Path(pi0_model.__file__).parent.rglob("*.py"))]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
