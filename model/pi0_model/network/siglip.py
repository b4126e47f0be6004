"""The SigLIP vision tower, with PaliGemma's projector."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pi0_model.network.ops import NORM_EPS, PLAIN, Ops
from pi0_model.network.sizes import VisionSizes


class VisionBlock(nn.Module):
    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.qkv = nn.Linear(sizes.width, 3 * sizes.width)
        self.out = nn.Linear(sizes.width, sizes.width)
        self.up = nn.Linear(sizes.width, sizes.mlp_width)
        self.down = nn.Linear(sizes.mlp_width, sizes.width)

    def forward(
        self, x: Tensor, normed: Tensor, mlp_norm: nn.LayerNorm, following: nn.LayerNorm, ops: Ops
    ) -> tuple[Tensor, Tensor]:
        """x: the float32 residual stream, [images * tokens, width]."""
        qkv = ops.vision_qkv(normed, self.qkv.weight, self.qkv.bias)
        attended = ops.vision_attend(qkv, self.sizes.tokens, self.sizes.heads)
        x, normed = ops.vision_close_branch(
            attended, self.out.weight, self.out.bias, x, mlp_norm.weight, mlp_norm.bias
        )
        hidden = ops.vision_mlp(normed, self.up.weight, self.up.bias)
        return (ops.vision_close_mlp or ops.vision_close_branch)(
            hidden, self.down.weight, self.down.bias, x, following.weight, following.bias
        )


RunVisionBlock = Callable[..., tuple[Tensor, Tensor]]


class Siglip(nn.Module):
    def __init__(self, sizes: VisionSizes, output_width: int) -> None:
        super().__init__()
        self.sizes = sizes
        self.patches = nn.Conv2d(3, sizes.width, sizes.patch, stride=sizes.patch)
        self.positions = nn.Parameter(torch.zeros(sizes.tokens, sizes.width))
        self.blocks = nn.ModuleList(VisionBlock(sizes) for _ in range(sizes.depth))
        # Two per block, then the final norm.
        self.norms = nn.ModuleList(
            nn.LayerNorm(sizes.width, NORM_EPS) for _ in range(2 * sizes.depth + 1)
        )
        self.projector = nn.Linear(sizes.width, output_width)

    def forward(
        self, pixels: Tensor, ops: Ops = PLAIN, run_block: RunVisionBlock = VisionBlock.forward
    ) -> Tensor:
        """[images, side, side, 3] in -1..1 to [images * tokens, output_width]."""
        patch = self.sizes.patch
        # A matrix product, because cuDNN would run a float32 convolution in TF32.
        patches = pixels.unfold(1, patch, patch).unfold(2, patch, patch).flatten(3).flatten(1, 2)
        x = F.linear(patches, self.patches.weight.flatten(1), self.patches.bias) + self.positions
        x = x.flatten(0, 1)
        normed = self.norms[0](x).to(self.projector.weight.dtype)
        for i, block in enumerate(self.blocks):
            norms = self.norms[2 * i + 1], self.norms[2 * i + 2]
            x, normed = run_block(block, x, normed, *norms, ops)
        return F.linear(normed, self.projector.weight, self.projector.bias)
