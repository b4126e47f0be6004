"""Putting the language model's MLPs, nine tenths of the prefix's work, in FP8."""

import torch

from pi0_model.errors import SetupError
from pi0_model.network import fp8
from pi0_model.network.model import Model


def check_fp8(model: Model) -> None:
    device, sizes = model.embedding.device, model.sizes.language
    if model.embedding.dtype != torch.bfloat16:
        raise SetupError("--fp8 goes with bfloat16, not with --dtype float32")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device)
        raise SetupError(f"--fp8 needs an Ada or Hopper GPU, or a newer one; this is a {name}")
    if sizes.width % 16 or sizes.mlp_width % 16:
        raise SetupError("--fp8 needs a language model whose widths are multiples of 16")


def to_fp8(model: Model) -> None:
    """In place, and for good."""
    for name, layer in model.language.named_modules():
        if name.endswith(("gate_up", "down")):
            weight = layer.get_parameter("weight")
            del layer.weight
            # As parameters, whose shapes the compiler takes as fixed.
            parts = (torch.nn.Parameter(part, False) for part in fp8.quantized(weight))
            vars(layer)["weight"] = fp8.Scaled(*parts)
