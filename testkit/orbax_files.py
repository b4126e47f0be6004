"""Writing Orbax's layout with tensorstore."""

import json

import tensorstore


def create_arrays(folder, shapes, chunks, *, dtype="float32", zarr3=False, ocdbt=True, suffix=True):
    """Return the empty arrays by name. `chunks` takes a shape."""
    folder.mkdir(parents=True)
    paths = {name: ["params", *name.split("/"), *["value"] * suffix] for name in shapes}
    tree = {
        str(tuple(path)): {"key_metadata": [{"key": key, "key_type": 2} for key in path]}
        for path in paths.values()
    }
    metadata = {"use_zarr3": zarr3, "store_array_data_equal_to_fill_value": True}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree, **metadata}))
    arrays, context = {}, tensorstore.Context()
    for name, shape in shapes.items():
        key = ".".join(paths[name]) + "/"
        store = {"driver": "file", "path": f"{folder}/{key}"}
        if ocdbt:
            store = {
                "driver": "ocdbt",
                "base": {"driver": "file", "path": f"{folder}/"},
                "path": key,
            }
        spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
        if not zarr3:
            spec["metadata"] = {"compressor": {"id": "zstd", "level": 1}}
        arrays[name] = tensorstore.open(
            spec | {"store_data_equal_to_fill_value": True},
            create=True,
            shape=shape,
            dtype=tensorstore.dtype(dtype),
            chunk_layout=tensorstore.ChunkLayout(chunk_shape=chunks(shape)),
            context=context,
        ).result()
    return arrays
