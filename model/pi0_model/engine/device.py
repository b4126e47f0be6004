"""Choosing the device and the dtype."""

import torch

from pi0_model.errors import SetupError
from pi0_model.network.sizes import ModelSizes

# Below this width a CPU gains nothing from bfloat16, so it keeps float32's accuracy.
_WIDE = 512


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, index = ("cuda" if name == "auto" else name).partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise SetupError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise SetupError(
            f"there is no device {name}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device, sizes: ModelSizes) -> torch.dtype:
    if name != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
    if device.type == "cuda":
        faster = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        faster = sizes.language.width >= _WIDE and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if faster else torch.float32
