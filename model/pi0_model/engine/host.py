"""Several engines in one process: what they share, and starting and stopping one among them."""

import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from pi0_model.checkpoint.load import Checkpoint
from pi0_model.checkpoint.store import TensorStore
from pi0_model.engine.device import broke_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.fallback import DeviceFaultError, Failures
from pi0_model.engine.interface import InSlice
from pi0_model.engine.memory import is_out_of_memory, trim_heap
from pi0_model.engine.reading import CheckpointReader
from pi0_model.engine.slices import Abandoned, in_slices, never_beside_batches, uninterrupted
from pi0_model.engine.startup import Shared, start_among_others
from pi0_model.engine.weights import Weights
from pi0_model.errors import NotEnoughMemoryError, SetupError

log = logging.getLogger(__name__)

# How long a thread waits for Python's lock before it claims it. At the usual 5 ms, a compiler on
# another thread would add that much to every call into torch or a socket.
_SWITCH_SECONDS = 1e-4
_GPU_THREAD = ThreadPoolExecutor(1, "starting")


class Host:
    """Its engines share weights, buffers and tuned choices, so one thread must run them all.

    While that thread serves, call `start` and `stop` from another one, and give them `in_slice`.
    """

    def __init__(self) -> None:
        self._weights, self._shared = TensorStore(), Shared(TensorStore(), {}, {})
        self._engines: WeakSet[Engine] = WeakSet()
        self._starting = threading.Lock()

    def weight_bytes(self) -> int:
        """Of all its engines, with each shared tensor counted once."""
        return self._weights.bytes()

    def start(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        in_slice: InSlice | None = None,
        **options: Any,
    ) -> tuple[Engine, str]:
        """A warm and checked engine, and its fingerprint. `options` are those of `start_engine`.

        After an error it has freed what it took, and the other engines are as they were.
        """
        start = partial(self._start, checkpoint, device, dtype, options)
        with self._starting:
            if in_slice is None:
                return _or_clean_up(start, device, None)
            with _quick_switching(), _starting_thread(device) as thread:
                return thread.submit(_or_clean_up, start, device, in_slice).result()

    def stop(self, engine: Engine, in_slice: InSlice | None = None) -> None:
        """Free what no other engine uses. `engine` cannot run after this."""
        device = engine.target.device
        self._engines.discard(engine)
        try:
            with in_slices(in_slice, device):
                # On a GPU, freeing must not overlap the capture of an engine that is starting.
                with never_beside_batches() if engine.target.on_gpu else nullcontext():
                    engine.close()
                _return_memory(device)
        except Abandoned as abandoned:
            raise abandoned.reason from None

    def _start(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        options: dict[str, Any],
    ) -> tuple[Engine, str]:
        reader, before = CheckpointReader(checkpoint, device, dtype), self.weight_bytes()
        if not before:
            reader.require_room_for_all()
        weights = Weights(reader.source(), self._weights)
        engine = start_among_others(
            weights, checkpoint.recipe, self._shared, is_alone=not self._engines, **options
        )
        _return_memory(device)  # of the check
        self._engines.add(engine)
        total = self.weight_bytes() / 2**20
        log.info("weights: %.0f MiB in all, after %.0f MiB", total, before / 2**20)
        return engine, reader.fingerprint


def _or_clean_up(
    start: Callable[[], tuple[Engine, str]], device: torch.device, in_slice: InSlice | None
) -> tuple[Engine, str]:
    try:
        with in_slices(in_slice, device):
            return start()
    except Abandoned as abandoned:
        failure = abandoned.reason
    except Exception as error:
        log.debug("the start has failed", exc_info=True)
        failure = _explained(error, device)
    # Its frames, and those of its causes, hold all that was loaded.
    failure.__traceback__ = failure.__context__ = failure.__cause__ = None
    if not isinstance(failure, DeviceFaultError):
        gc.collect()
        with suppress(Abandoned), in_slices(in_slice, device):
            _return_memory(device)
    raise failure


def _explained(error: Exception, device: torch.device) -> Exception:
    if isinstance(error, SetupError):
        return error
    cause = " ".join(str(error).split())[:300]
    if broke_device(error, device):
        return DeviceFaultError(Failures(first_error=cause))
    if is_out_of_memory(error):
        return NotEnoughMemoryError(f"too little memory on {device}: {cause}")
    return error


def _return_memory(device: torch.device) -> None:
    trim_heap()
    if device.type == "cuda":
        with uninterrupted("freeing"):
            torch.cuda.empty_cache()


def _starting_thread(device: torch.device) -> AbstractContextManager[ThreadPoolExecutor]:
    """A GPU's must last: cuDNN's kernels belong to the thread that planned them, and graphs go on
    using them. A CPU's must end, and with it OpenMP's workers, which would slow every batch."""
    return nullcontext(_GPU_THREAD) if device.type == "cuda" else ThreadPoolExecutor(1, "starting")


@contextmanager
def _quick_switching() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
