"""The arrays of an Orbax folder, read with tensorstore alone."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
import torch
from torch import Tensor

from pi0_model.errors import SetupError
from pi0_model.typed_json import convert, read_object

Block = tuple[slice, ...]

WHOLE_BYTES = 2**28  # a larger array is read one stored chunk at a time


class Arrays:
    """A chunk spans every layer and may take 2 GiB, so only the latest block read is kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest: tuple[tuple[str, Block], Tensor] | None = None
        metadata = read_object(folder / "_METADATA")
        paths = _key_paths(metadata, f"{folder / '_METADATA'}: tree_metadata")
        # Training wraps each array in a variable, whose one field is "value".
        end = -1 if all(path[-1:] == ["value"] for path in paths) else None
        context = tensorstore.Context()  # shared, so that the index is read once
        self._arrays = {
            "/".join(path[path[:1] == ["params"] : end]): self._open(
                ".".join(path), metadata, context
            )
            for path in paths
        }
        self.shapes = {name: tuple(array.shape) for name, array in self._arrays.items()}

    def blocks(self, name: str) -> list[Block]:
        array, shape = self._arrays[name], self.shapes[name]
        is_small = array.size * array.dtype.numpy_dtype.itemsize <= WHOLE_BYTES
        steps = shape if is_small else array.chunk_layout.read_chunk.shape or shape
        spans = (
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, [step or 1 for step in steps], strict=True)
        )
        return list(itertools.product(*spans))

    def order(self, name: str, block: Block) -> tuple[Any, ...]:
        """The largest chunks go first, while the model still takes little memory."""
        chunk = math.prod(span.stop - span.start for span in self.blocks(name)[0])
        return -chunk, name, [span.start for span in block]

    def block(self, name: str, block: Block) -> Tensor:
        if self._latest is None or self._latest[0] != (name, block):
            self._latest = None
            self._latest = (name, block), self.read(name, block)
        return self._latest[1]

    def read(self, name: str, block: Block = ()) -> Tensor:
        try:
            values = self._arrays[name][block].read().result()
        except ValueError as error:
            raise self._damaged(name, error) from error
        if values.dtype.name == "bfloat16":  # not numpy's own, so torch does not know it
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)

    def _open(
        self, name: str, metadata: dict[str, Any], context: tensorstore.Context
    ) -> tensorstore.TensorStore:
        files = {"driver": "file", "path": f"{self._folder.resolve()}/"}
        store: dict[str, Any] = {"driver": "file", "path": f"{files['path']}{name}/"}
        if (self._folder / "manifest.ocdbt").exists():
            store = {"driver": "ocdbt", "base": files, "path": f"{name}/"}
        spec = {
            "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
            "kvstore": store,
            # If every chunk was written, an absent one is damage, and must not read as zeros.
            "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
        }
        try:
            array = tensorstore.open(spec, read=True, context=context).result()
        except ValueError as error:
            raise self._damaged(name, error) from error
        if array.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
            raise SetupError(f"tensor {name} is {array.dtype.name}; quantised files are not read")
        return array

    def _damaged(self, name: str, error: ValueError) -> SetupError:
        return SetupError(
            f"cannot read {name} from {self._folder}: a file there is missing, cut short or a Git "
            f"LFS pointer; copy it again ({str(error).split(' [')[0]})"
        )


def _key_paths(metadata: dict[str, Any], where: str) -> list[list[str]]:
    entries = convert(metadata.get("tree_metadata"), dict[str, dict[str, Any]], where)
    return [
        [
            str(k.get("key"))
            for k in convert(entry.get("key_metadata"), tuple[dict[str, Any], ...], where)
        ]
        for entry in entries.values()
    ]
