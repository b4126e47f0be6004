"""From settings to a warm policy."""

import ctypes
import logging
import textwrap
import time
from dataclasses import fields
from functools import partial

import torch

from pi0_model.checkpoint.load import Checkpoint, open_checkpoint
from pi0_model.checkpoint.stored import Extras
from pi0_model.engine.device import choose_device, choose_dtype
from pi0_model.engine.fallback import DeviceFaultError, Failures
from pi0_model.engine.startup import start_engine
from pi0_model.network.model import Model
from pi0_server.policies.loader import DeviceLostError, InSlice
from pi0_server.policies.policy import Policy
from pi0_server.policies.restart import earlier_failures, restart
from pi0_server.policies.settings import PolicySettings

log = logging.getLogger(__name__)

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from glibc's malloc.h


class CheckpointLoader:
    def __init__(self, device: str) -> None:
        self._device = choose_device(device)

    def start(self, settings: PolicySettings, in_slice: InSlice | None = None) -> Policy:
        """After a GPU fault, a process that serves nothing yet gives way to a new one."""
        try:
            if in_slice is None:
                return load_policy(settings, earlier_failures())
            loaded = []
            in_slice(lambda: loaded.append(load_policy(settings, earlier_failures())), 1.0)
            return loaded[0]
        except DeviceFaultError as fault:
            if in_slice is None:
                restart(fault.failures)
            raise DeviceLostError(str(fault)) from fault

    def stop(self, policy: Policy, in_slice: InSlice) -> None:
        in_slice(torch.cuda.empty_cache, 0.02)


def load_policy(settings: PolicySettings, failures: Failures | None = None) -> Policy:
    device = choose_device(settings.device)
    checkpoint = open_with(settings)
    recipe = checkpoint.recipe
    in_fp8 = settings.fp8 or settings.fp8_vision
    dtype = choose_dtype(
        "bfloat16" if in_fp8 and settings.dtype == "auto" else settings.dtype,
        device,
        checkpoint.sizes,
    )
    log.info("loading %s from %s: %s on %s", recipe.policy, checkpoint.folder, dtype, device)
    if recipe.raw_units:
        log.warning("raw_units is set: states and actions are not in any robot's units")
    fingerprints = []

    def load_model() -> Model:
        started = time.monotonic()
        model, fingerprint = checkpoint.load_model(device, dtype)
        fingerprints.append(fingerprint + settings.fingerprint_suffix)
        seconds = time.monotonic() - started
        log.info("weights loaded in %.1f s; fingerprint %s", seconds, fingerprints[-1])
        return model

    engine = start_engine(
        load_model,
        recipe,
        compile=settings.compile,
        max_batch=settings.max_batch,
        fp8=settings.fp8,
        fp8_vision=settings.fp8_vision,
        int8=settings.int8,
        failures=failures,
    )
    if device.type == "cpu":
        _keep_freed_memory()
    # The allocator's own count, which needs no call to the device.
    device_bytes = partial(torch.cuda.memory_reserved, device) if device.type == "cuda" else int
    fallback = engine.fallback and textwrap.shorten(engine.fallback, 200)
    return Policy(checkpoint.transforms(), engine, fingerprints[-1], device_bytes, fallback)


def open_with(settings: PolicySettings) -> Checkpoint:
    return open_checkpoint(
        settings.checkpoint,
        recipe_file=settings.recipe,
        num_steps=settings.num_steps,
        rtc_mode=settings.rtc,
        **{field.name: getattr(settings, field.name) for field in fields(Extras)},
    )


def _keep_freed_memory() -> None:
    """Else glibc returns each layer's activations to the system, and the next faults them in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_M_TOP_PAD, 64 << 20)  # the size of a thread's heap, so that an empty one is kept
