"""Choosing the device and the dtype."""

import os
from pathlib import Path

import torch

from pi0_model.engine.cuda_graphs import CaptureError
from pi0_model.errors import SetupError
from pi0_model.network.sizes import ModelSizes

_WIDE = 512

_ROOT = Path("/")
# What the driver makes on Linux, on a Jetson and in WSL.
_DRIVER_FILES = ("dev/nvidia[0-9]*", "dev/nvgpu", "usr/lib/wsl/lib/libcuda.so*")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus


def choose_device(name: str) -> torch.device:
    """`auto` is the CPU only where there is no NVIDIA GPU, since a GPU is far faster."""
    if name == "cpu" or (name == "auto" and not (torch.cuda.is_available() or _has_nvidia_gpu())):
        return torch.device("cpu")
    kind, _, index = ("cuda" if name == "auto" else name).partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise SetupError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    number, count = int(index or 0), torch.cuda.device_count()
    if number >= count and (torch.cuda.is_available() or not _has_nvidia_gpu()):
        raise SetupError(
            f"there is no device {name}: torch {torch.__version__} finds {count} CUDA devices"
        )
    device = torch.device("cuda", number)
    _require_usable(device)
    return device


def choose_dtype(name: str, device: torch.device, sizes: ModelSizes) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        faster = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        faster = not is_small(sizes) and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if faster else torch.float32


def is_small(sizes: ModelSizes) -> bool:
    """If so, a CPU spends its time between the products: neither bfloat16 nor more cores help."""
    return sizes.language.width < _WIDE


def check_device(device: torch.device) -> None:
    """Raise if a kernel has faulted. After that, every CUDA call of the process fails."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def broke_device(error: Exception, device: torch.device) -> bool:
    """Whether, after `error`, only a new process can use the device."""
    try:
        check_device(device)
    except RuntimeError:
        return True
    return isinstance(error, CaptureError)


def _has_nvidia_gpu() -> bool:
    """Whether or not it has a driver. One that the user has hidden does not count."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return any(any(_ROOT.glob(pattern)) for pattern in _DRIVER_FILES) or any(
        (card / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (card / "class").read_text().startswith(_DISPLAY_CLASS)
        for card in _ROOT.glob("sys/bus/pci/devices/*")
    )


def _require_usable(device: torch.device) -> None:
    problem = f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it"
    way_out = "To serve from the CPU, at seconds a chunk, pass --device cpu"
    if not torch.backends.cuda.is_built():
        raise SetupError(
            f"{problem}: it was built without CUDA. Install a CUDA build of torch. {way_out}"
        )
    try:
        torch.ones(1, device=device).item()  # runs a kernel, which torch may lack for an old GPU
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(
            f"{problem}: {cause}. This torch is built for CUDA {torch.version.cuda}. Install a "
            "driver for that (580 or newer for CUDA 13), or a torch that is built for the driver "
            "and the GPU that nvidia-smi shows (https://pytorch.org/get-started/locally). "
            f"A container also needs --gpus all. {way_out}"
        ) from error
