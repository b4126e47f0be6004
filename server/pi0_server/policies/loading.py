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
from pi0_server.policies.policy import Policy
from pi0_server.policies.restart import earlier_failures, restart
from pi0_server.policies.settings import PolicySettings

log = logging.getLogger(__name__)

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from glibc's malloc.h


def load_or_restart(settings: PolicySettings) -> Policy:
    """For a process that serves nothing yet: after a GPU fault, a new one takes its place."""
    try:
        return load_policy(settings, earlier_failures())
    except DeviceFaultError as fault:
        restart(fault.failures)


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
