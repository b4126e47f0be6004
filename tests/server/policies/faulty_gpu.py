"""`pi0-serve` on a CPU that behaves as a GPU with broken paths: FAULTS=kernel,capture,sound

As with CUDA, a faulting kernel makes every later call of the process fail.
"""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock

import torch

from pi0_model.backends.backend import Backend
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine import device, startup
from pi0_model.engine.plan import Plan
from pi0_server.__main__ import main
from pi0_server.policies import loading

faults = []


def check_device(_):
    if faults:
        raise RuntimeError("CUDA error: a later call failed too")


class Faulting(Backend):
    def ops(self, below, target, choice):
        def attend(*_):
            faults.append(True)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        return replace(below, attend=attend)


class Sound(Backend):
    def ops(self, below, target, choice):
        check_device(target.device)
        return below


@contextmanager
def broken_capture(*_, **__):
    yield
    raise RuntimeError("operation not permitted when stream is capturing")


def announcing(*arguments, load=loading.CheckpointLoader.start):
    policy = load(*arguments)
    loading.log.info("Policy.fallback is %r", policy.fallback)
    return policy


PATHS = {
    "kernel": Plan("kernel", {"denoise": ("faulting",)}),
    "capture": Plan("capture", {}, graphs=True),
    "sound": Plan("sound", {"denoise": ("sound",)}),
}

if __name__ == "__main__":
    BACKENDS.update(faulting=Faulting(), sound=Sound())
    startup.paths = lambda *_, **__: [PATHS[name] for name in os.environ["FAULTS"].split(",")]
    device.check_device, loading.CheckpointLoader.start = check_device, announcing
    torch.cuda.graph = broken_capture
    torch.cuda.CUDAGraph = torch.cuda.graph_pool_handle = Mock()
    main()
