"""From settings to a warm policy."""

import ctypes
import logging
import textwrap
from functools import partial

import torch

from pi0_model.checkpoint.load import Checkpoint, open_checkpoint
from pi0_model.engine.device import choose_device, choose_dtype
from pi0_model.engine.engine import Engine
from pi0_model.engine.fallback import DeviceFaultError
from pi0_model.engine.host import Host
from pi0_model.engine.interface import InSlice
from pi0_server.policies.loader import DeviceLostError
from pi0_server.policies.policy import Policy
from pi0_server.policies.restart import earlier_failures, restart
from pi0_server.policies.settings import PolicySettings

log = logging.getLogger(__name__)

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from glibc's malloc.h


class CheckpointLoader:
    """Its policies share one device, and the weights that they have in common."""

    def __init__(self, device: str) -> None:
        self._device, self._host = choose_device(device), Host()

    def start(self, settings: PolicySettings, in_slice: InSlice | None = None) -> Policy:
        """After a GPU fault, a process that serves nothing yet gives way to a new one."""
        try:
            return self._load(settings, in_slice)
        except DeviceFaultError as fault:
            if in_slice is None and fault.failures.paths:  # else it would only meet the same fault
                restart(fault.failures)
            raise DeviceLostError(str(fault)) from fault

    def stop(self, policy: Policy, in_slice: InSlice) -> None:
        assert isinstance(policy.engine, Engine)
        in_slice(lambda: None, 0)  # a batch whose robots have all gone may still be running
        self._host.stop(policy.engine, in_slice)

    def prepare_to_serve(self) -> None:
        """Else glibc gives back each layer's activations, and the next layer faults them in."""
        if self._device.type == "cpu" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
            mallopt(_M_TOP_PAD, 64 << 20)  # a thread's whole heap, so that an empty one is kept

    def weight_bytes(self) -> int:
        return self._host.weight_bytes()

    def _load(self, settings: PolicySettings, in_slice: InSlice | None) -> Policy:
        device, checkpoint = self._device, open_with(settings)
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
        transforms = checkpoint.transforms()  # first, so that no later error strands an engine
        engine, fingerprint = self._host.start(
            checkpoint,
            device,
            dtype,
            in_slice,
            compile=settings.compile,
            max_batch=settings.max_batch,
            fp8=settings.fp8,
            fp8_vision=settings.fp8_vision,
            int8=settings.int8,
            failures=earlier_failures(),
        )
        fingerprint += settings.fingerprint_suffix
        log.info("loaded; fingerprint %s", fingerprint)
        # The allocator's own count, which needs no call to the device.
        device_bytes = partial(torch.cuda.memory_reserved, device) if device.type == "cuda" else int
        fallback = engine.fallback and textwrap.shorten(engine.fallback, 200)
        return Policy(transforms, engine, fingerprint, device_bytes, fallback)


def open_with(settings: PolicySettings) -> Checkpoint:
    return open_checkpoint(
        settings.checkpoint,
        recipe_file=settings.recipe,
        num_steps=settings.num_steps,
        rtc_mode=settings.rtc,
        config=settings.config,
        norm_stats=settings.norm_stats,
        tokenizer=settings.tokenizer,
        action_tokenizer=settings.action_tokenizer,
        base_checkpoint=settings.base_checkpoint,
        bucket_credentials=settings.bucket_credentials,
    )
