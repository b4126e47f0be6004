"""Checkpoints of the real shapes with random weights, and the standard workload for them."""

import json
import math
import re
import shutil
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pi0_model.checkpoint.layout import infer_sizes
from pi0_model.checkpoint.load import Checkpoint
from pi0_model.checkpoint.safetensors_file import in_our_layout
from pi0_model.checkpoint.stored import Piece, StoredTensor
from testkit.reference import DATA, cases, open_reference

# 20 tokens in the stand-in tokenizer, with BOS and π0's newline.
PROMPT = "pick up the small red cube from the left drawer and place it next to the wooden bowl"


def stored_tensors(kind: str, device: str = "cpu") -> list[StoredTensor]:
    """Every tensor that LeRobot saves with dtype bfloat16, drawn when it is read."""
    listing = json.loads((DATA / "full_size" / f"lerobot_{kind}.json").read_text())["tensors"]
    return [
        StoredTensor(
            name,
            tuple(entry["shape"]),
            (
                Piece(
                    partial(_draw, name, entry["shape"], entry["dtype_if_bfloat16_config"], device)
                ),
            ),
        )
        for name, entry in listing.items()
    ]


def in_memory(kind: str, device: str, layers: int | None = None) -> Checkpoint:
    """The reference checkpoint's recipe, on full-size weights or on their first `layers`."""
    kept = [
        tensor
        for tensor in stored_tensors(kind, device)
        if not (
            layers
            and (layer := re.search(r"layers\.(\d+)", tensor.name))
            and int(layer[1]) >= layers
        )
    ]
    tensors = in_our_layout(kept, kind)
    sizes = infer_sizes(kind, tensors, 16)
    return replace(open_reference(f"lerobot_{kind}"), tensors=tensors, sizes=sizes)


def _draw(name: str, shape: list[int], dtype: str, device: str) -> torch.Tensor:
    """Scaled so that each layer keeps its input's size, and every input moves the actions."""
    values = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    if device == "meta":
        return values
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    mean = 1.0 if "vision_tower" in name and "norm" in name and name.endswith("weight") else 0.0
    deviation = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.05
    return values.normal_(mean, deviation, generator=generator)


def write_checkpoint(kind: str, folder: Path, device: str = "cpu") -> Path:
    """The reference checkpoint's side files, around full-size weights and a padded tokenizer.

    π0 has three cameras. π0.5 has two, and an empty one.
    """
    weights = folder / "model.safetensors"
    if not weights.exists():
        skip = shutil.ignore_patterns(weights.name)
        source = DATA / f"lerobot_{kind}" / "checkpoint"
        shutil.copytree(source, folder, ignore=skip, dirs_exist_ok=True)
        tensors = {
            tensor.name: tensor.pieces[0].read().cpu() for tensor in stored_tensors(kind, device)
        }
        _write_tokenizer(folder / "tokenizer", max(len(tensor) for tensor in tensors.values()))
        save_file(tensors, weights.with_suffix(".partial"))
        weights.with_suffix(".partial").rename(weights)
    return folder


def write_orbax(folder: Path) -> Path:
    """openpi's π0.5 for DROID: 13 GB of float32, in the chunks of up to 2 GiB that Orbax writes."""
    if not (folder / "assets").exists():
        from testkit.orbax_files import create_arrays  # the GPU check must not need tensorstore

        shutil.rmtree(folder, ignore_errors=True)
        shapes = json.loads((DATA / "full_size/openpi_pi05.json").read_bytes())
        for name, array in create_arrays(folder / "params", shapes, _orbax_chunks).items():
            values = torch.empty(array.shape).normal_(0, 0.02) + name.endswith("/scale")
            array.write(values.numpy(), can_reference_source_data_indefinitely=True).result()
        _write_tokenizer(folder / "tokenizer", shapes["PaliGemma/llm/embedder/input_embedding"][0])
        shutil.copytree(DATA / "openpi_pi05_droid/checkpoint/assets", folder / "assets")
    return folder


def _orbax_chunks(shape: list[int]) -> list[int]:
    chunk = list(shape)
    while 4 * math.prod(chunk) > 2**31:
        chunk[chunk.index(max(chunk))] //= 2
    return chunk


def _write_tokenizer(folder: Path, vocabulary: int) -> None:
    source = DATA / "tokenizer" / "hf"
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    pieces = tokenizer["model"]["vocab"]
    pieces |= {f"<filler{i}>": i for i in range(len(pieces), vocabulary)}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(source / "tokenizer_config.json", folder)


def observation(kind: str) -> dict[str, Any]:
    """The arguments of `infer`, with 224 px frames, for `write_checkpoint`'s robot."""
    return cases(f"lerobot_{kind}")["all_cameras"].observation | {"prompt": PROMPT}
