"""The arrays of an Orbax folder, read without JAX."""

import itertools
import math
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore
import torch
import zstandard
from torch import Tensor

from pi0_model.checkpoint.stored import FileVersion, row_spans
from pi0_model.errors import SetupError
from pi0_model.typed_json import convert, read_object

Block = tuple[slice, ...]

_DTYPES = {"<f4": torch.float32, "<f2": torch.float16, "bfloat16": torch.bfloat16}
_READ_BYTES = 2**22


class Part(NamedTuple):
    """Some rows of one layer, which lie side by side in one stored chunk."""

    chunk: Block
    layer: tuple[int, ...]  # along the array's first axes, which hold the stacked tensors
    block: Block  # along the others
    lane: Hashable
    order: tuple[Any, ...]


class Arrays:
    """A chunk spans every layer and may take 2 GiB.

    tensorstore decodes one through several buffers of that size, and most of its time goes to
    mapping their pages. So openpi's own encoding is decompressed here, a few rows at a time.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._latest = threading.local()  # the chunk that each thread is in
        metadata = read_object(folder / "_METADATA")
        self._version = FileVersion(folder / "_METADATA")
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
        encodings = {name: a.spec().to_json()["metadata"] for name, a in self._arrays.items()}
        self._streamed = {name: e for name, e in encodings.items() if _is_plain_zstd(e)}

    def parts(self, name: str, index: tuple[int, ...]) -> Iterator[Part]:
        """Those that make up `array[index]`."""
        shape = self.shapes[name]
        steps = [step or 1 for step in self._arrays[name].chunk_layout.read_chunk.shape or shape]
        spans = (
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, steps, strict=True)
        )
        for chunk in itertools.product(*spans):
            if not all(span.start <= i < span.stop for i, span in zip(index, chunk, strict=False)):
                continue
            # The largest chunks go first, while the model still takes little memory.
            turn = -math.prod(steps), name, tuple(span.start for span in chunk)
            lane = turn if name in self._streamed else "one whole chunk at a time"
            rows, *others = chunk[len(index) :]
            for span in row_spans(rows, math.prod(steps[len(index) + 1 :])):
                yield Part(chunk, index, (span, *others), lane, (*turn, index, span.start))

    def read_part(self, name: str, part: Part) -> Tensor:
        """Quick when a thread reads a chunk's parts in their order."""
        latest = self._latest
        try:
            if getattr(latest, "key", None) != (name, part.chunk):
                latest.key = latest.values = None  # frees it first
                latest.values = self._stream(name, part.chunk) or self.read(name, part.chunk)
                latest.key = name, part.chunk
            index = (i - span.start for i, span in zip(part.layer, part.chunk, strict=False))
            block = (
                slice(span.start - whole.start, span.stop - whole.start)
                for span, whole in zip(part.block, part.chunk[len(part.layer) :], strict=True)
            )
            values: Tensor = latest.values[(*index, *block)]
        except (ValueError, zstandard.ZstdError) as error:
            raise self._damaged(name, error) from error
        finally:
            self._version.check()
        return values

    def read(self, name: str, block: Block = ()) -> Tensor:
        try:
            values = self._arrays[name][block].read().result()
        except ValueError as error:
            raise self._damaged(name, error) from error
        if values.dtype.name == "bfloat16":  # not numpy's own, so torch does not know it
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)

    def _stream(self, name: str, chunk: Block) -> "_StreamedChunk | None":
        if (encoding := self._streamed.get(name)) is None:
            return None
        store, shape = self._arrays[name].kvstore, encoding["chunks"]
        position = (str(span.start // step) for span, step in zip(chunk, shape, strict=True))
        key = encoding["dimension_separator"].join(position)
        if store is None or store.read(key, byte_range=slice(0, 0)).result().state != "value":
            return None  # tensorstore knows whether an absent chunk is zeros or damage
        return _StreamedChunk(store, key, shape, _DTYPES[encoding["dtype"]])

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

    def _damaged(self, name: str, error: Exception) -> SetupError:
        return SetupError(
            f"cannot read {name} from {self._folder}: a file there is missing, cut short or a Git "
            f"LFS pointer; copy it again ({str(error).split(' [')[0]})"
        )


class _StreamedChunk:
    """A stored chunk that is decompressed only as far as it has been indexed."""

    def __init__(
        self, store: tensorstore.KvStore, key: str, shape: list[int], dtype: torch.dtype
    ) -> None:
        self._store, self._key, self._shape, self._dtype = store, key, shape, dtype
        self._start_over()

    def __getitem__(self, where: tuple[Any, ...]) -> Tensor:
        """`where` is some numbers, then a slice for each other axis."""
        axis = sum(isinstance(i, int) for i in where)
        rows, *others = where[axis:]
        values = torch.empty(rows.stop - rows.start, *self._shape[axis + 1 :], dtype=self._dtype)
        first = (*where[:axis], rows.start, *[0] * len(others))
        start = int(np.ravel_multi_index(first, self._shape)) * self._dtype.itemsize
        if start < self._decompressed.tell():
            self._start_over()
        self._decompressed.seek(start)
        if self._decompressed.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
            raise ValueError(f"chunk {self._key} ends early")
        return values[(slice(None), *others)]  # a chunk at the array's edge is padded

    def _start_over(self) -> None:
        source: Any = _StoredValue(self._store, self._key)
        self._decompressed = zstandard.ZstdDecompressor().stream_reader(
            source, _READ_BYTES, read_across_frames=True
        )


class _StoredValue:
    """One value of a key-value store, as a file."""

    def __init__(self, store: tensorstore.KvStore, key: str) -> None:
        self._store, self._key, self._position = store, key, 0

    def read(self, size: int) -> bytes:
        try:
            data = self._read_to(self._position + size)
        except ValueError:  # the store tells no sizes, and refuses a range past the end
            data = self._read_to(None)
        self._position += len(data)
        return data

    def _read_to(self, end: int | None) -> bytes:
        return self._store.read(self._key, byte_range=slice(self._position, end)).result().value


def _is_plain_zstd(encoding: dict[str, Any]) -> bool:
    """Zarr 2, as openpi writes it."""
    return (
        (encoding.get("compressor") or {}).get("id") == "zstd"
        and (encoding["order"], encoding["filters"]) == ("C", None)
        and encoding["dtype"] in _DTYPES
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
