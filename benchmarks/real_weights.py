"""What eight bits do to trained weights and their activations, which have outliers.

No trained π0 is small enough to fetch for this, so two public models of its parts stand in: a small
language model's MLPs, and a SigLIP tower. They run through the backends' own operations.
"""

import argparse
import copy
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer, SiglipVisionModel

from pi0_model.backends.registry import BACKENDS
from pi0_model.network.ops import PLAIN
from pi0_model.network.siglip import Siglip
from pi0_model.network.sizes import VisionSizes
from testkit.mlp import ON_A_CPU, backend_mlp
from testkit.reference import DATA

LANGUAGE, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/siglip-base-patch16-224"
WAYS = {"bfloat16": "onednn", "FP8": "fp8", "int8": "int8"}
TEXT, TOKENS = Path(__file__).parents[1] / "LICENSE", 512
SILU_TO_GELU = 1.702  # silu(x) is close to 1.702 * gelu(x / 1.702)


def errors(actual, expected):
    """Relative L2: of the median token, of the worst token, and of the worst dimension."""
    error = actual.float() - expected
    by_token, by_dimension = (error.norm(dim=d) / expected.norm(dim=d) for d in (1, 0))
    return [float(value) for value in (by_token.median(), by_token.max(), by_dimension.max())]


def describe(median, token, dimension):
    return f"median token {median:.1%}, worst token {token:.1%}, worst dimension {dimension:.1%}"


def mlps():
    model = AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(LANGUAGE)(" ".join(TEXT.read_text().split())).input_ids
    found, outliers = {way: [] for way in WAYS}, []

    def compare(mlp, inputs, _):
        normed, down = inputs[0][0], mlp.down_proj.weight
        gate_up = torch.cat(
            [mlp.gate_proj.weight / SILU_TO_GELU, mlp.up_proj.weight * SILU_TO_GELU]
        )
        hidden = PLAIN.gated_mlp(normed, gate_up)
        outliers.append(float(hidden.abs().max() / hidden.square().mean(1).sqrt().median()))
        for way, name in WAYS.items():
            actual = backend_mlp(name, gate_up, down)(normed)
            found[way].append(errors(actual, hidden @ down.T))

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(compare)
    model.model(torch.tensor([ids[:TOKENS]]))
    print(f"{LANGUAGE}: each MLP's output against float32, for {TOKENS} tokens")
    print(f"the largest input of a down projection is {max(outliers):.0f} times the usual one")
    for way, rows in found.items():
        print(f"{way:<9} median layer: {describe(*np.median(rows, 0))}")
        print(f"{'':<9} worst layer:  {describe(*np.max(rows, 0))}")


def load_tower():
    """In our layout, with a projector that changes nothing."""
    theirs = SiglipVisionModel.from_pretrained(VISION)
    config, theirs = theirs.config, getattr(theirs, "vision_model", theirs)
    width, positions = config.hidden_size, theirs.embeddings.position_embedding.weight
    sizes = VisionSizes(
        width, config.num_hidden_layers, config.intermediate_size, config.num_attention_heads,
        config.patch_size, len(positions),
    )  # fmt: skip
    tower, norms = Siglip(sizes, width), []
    tower.patches, tower.positions = theirs.embeddings.patch_embedding, positions
    for block, layer in zip(tower.blocks, theirs.encoder.layers, strict=True):
        attention = layer.self_attn
        for name in ("weight", "bias"):
            parts = [getattr(getattr(attention, f"{part}_proj"), name) for part in "qkv"]
            getattr(block.qkv, name).copy_(torch.cat(parts))
        block.out, block.up, block.down = attention.out_proj, layer.mlp.fc1, layer.mlp.fc2
        norms += [layer.layer_norm1, layer.layer_norm2]
    tower.norms = torch.nn.ModuleList([*norms, theirs.post_layernorm])
    tower.projector.weight.copy_(torch.eye(width))
    tower.projector.bias.zero_()
    return tower


def as_pixels(files):
    return torch.tensor(np.stack([Image.open(file) for file in files])) / 127.5 - 1


def as_jpeg(path):
    Image.open(path).save(file := io.BytesIO(), "JPEG", quality=95)
    return file


def vision():
    photographs = sorted((DATA / "frames").glob("*_224x224.png"))
    pixels = as_pixels(photographs)
    original = load_tower()
    expected = original(pixels)
    print(f"{VISION}: the tower's output against float32, for {len(pixels)} photographs")
    for way, name in WAYS.items():
        tower, backend = copy.deepcopy(original), BACKENDS[name]
        for module in (tower.blocks, tower.projector):
            module.bfloat16()
        for path, layer in tower.blocks.named_modules(prefix="vision.blocks"):
            if isinstance(layer, torch.nn.Linear):
                vars(layer)["weight"] = backend.weight(path, layer.weight)
        actual = tower(pixels, backend.ops(PLAIN, ON_A_CPU, {}))
        print(f"{way:<9} {describe(*errors(actual, expected))}")
    from_jpegs = original(as_pixels(map(as_jpeg, photographs)))
    print(f"for scale, float32 on JPEGs of quality 95: {describe(*errors(from_jpegs, expected))}")


def main():
    parts = {part.__name__: part for part in (mlps, vision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with torch.no_grad():
        for name in [only] if only else parts:
            parts[name]()


if __name__ == "__main__":
    main()
