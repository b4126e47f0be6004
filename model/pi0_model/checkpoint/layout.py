"""The tensors that make up a policy: their names, their shapes, and where each one goes.

Readers give tensors under these names. Shapes are written in named sizes, whose values are
whatever most tensors say, so that a single misshapen tensor is the one that gets blamed.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pi0_model.checkpoint.stored import StoredTensor
from pi0_model.errors import SetupError
from pi0_model.network.sizes import GemmaSizes, ModelSizes, PolicyKind, VisionSizes

EMBEDDING, HEAD = "language.embed_tokens.weight", "language.lm_head.weight"


class Entry(NamedTuple):
    name: str
    sizes: str  # one word an axis: a number, a named size, or a multiple such as 3*expert
    parameter: str | None  # entries that share one are stacked in order; None is never read


def entries(kind: PolicyKind, vision_depth: int, depth: int, own_head: bool) -> list[Entry]:
    """Every tensor that the training stacks save."""
    pi0, fast = kind == "pi0", kind == "pi0_fast"
    paligemma = [
        # First, since the largest temporary copy should be made while memory is empty.
        Entry(EMBEDDING, "vocabulary language", "embedding"),
        *([Entry(HEAD, "vocabulary language", "head")] if own_head else []),
        *_vision(vision_depth),
        *_gemma("language", depth, adaptive=False, cache_only=not fast),
    ]
    if fast:
        return paligemma
    return [
        *paligemma,
        *_gemma("expert", depth, adaptive=not pi0, cache_only=False),
        *(_affine("state_proj", "expert state", "state_in") if pi0 else ()),
        *_affine("action_in_proj", "expert action", "action_in"),
        *_affine("time_mlp_in", "expert 2*expert" if pi0 else "expert expert", "time_in"),
        *_affine("time_mlp_out", "expert expert", "time_out"),
        *_affine("action_out_proj", "action expert", "action_out"),
    ]


def parts_by_parameter(sizes: ModelSizes) -> dict[str, list[Entry]]:
    parts = defaultdict(list)
    for entry in entries(sizes.kind, sizes.vision.depth, sizes.language.depth, sizes.own_head):
        if entry.parameter:
            parts[entry.parameter].append(entry)
    return parts


def infer_sizes(
    kind: PolicyKind, tensors: Mapping[str, StoredTensor], vision_heads: int, pruned: bool = False
) -> ModelSizes:
    """Read the sizes off the shapes, refusing a missing, extra or misshapen tensor.

    A `pruned` checkpoint has only the tensors that are read.
    """
    own_head = kind == "pi0_fast" and HEAD in tensors
    expected = {
        entry.name: entry.sizes.split()
        for entry in entries(kind, _depth("vision", tensors), _gemma_depth(tensors), own_head)
        if entry.parameter or not pruned
    }
    problems = [f"missing tensor {name}" for name in expected if name not in tensors]
    problems += [f"unexpected tensor {t.name}" for n, t in tensors.items() if n not in expected]
    _refuse(kind, problems)

    votes = defaultdict(list)
    for name, axes in expected.items():
        for axis, length in zip(axes, tensors[name].shape, strict=False):
            votes[axis].append(length)
    size = defaultdict(int, {axis: statistics.mode(lengths) for axis, lengths in votes.items()})
    size |= {"3": 3, "2*expert": 2 * size["expert"], "3*expert": 3 * size["expert"]}
    for name, axes in expected.items():
        stored, shape = tensors[name], [size[axis] for axis in axes]
        if list(stored.shape) != shape or 0 in shape:
            problems.append(f"tensor {stored.name} has shape {list(stored.shape)}, not {shape}")
    _refuse(kind, problems)
    if size["head"] % 2 or size["queries"] % size["head"] or size["vision"] % vision_heads:
        raise SetupError(
            f"the attention weights do not split into heads: {size['queries']} q_proj rows by "
            f"{size['head']} k_proj rows, and vision width {size['vision']} by {vision_heads}"
        )

    def gemma(part: str) -> GemmaSizes:
        heads = size["queries"] // size["head"]
        return GemmaSizes(
            size[part], _gemma_depth(tensors), size[f"{part}_mlp"], heads, size["head"]
        )

    vision = VisionSizes(
        width=size["vision"],
        depth=_depth("vision", tensors),
        mlp_width=size["vision_mlp"],
        heads=vision_heads,
        patch=size["patch"],
        tokens=size["patches"],
    )
    return ModelSizes(
        kind=kind,
        vision=vision,
        language=gemma("language"),
        expert=None if kind == "pi0_fast" else gemma("expert"),
        vocabulary=size["vocabulary"],
        action_width=size["action"],
        state_width=size["state"],
        own_head=own_head,
    )


def _refuse(kind: PolicyKind, problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
        raise SetupError(f"the weights are not a whole {kind}: {'; '.join(problems[:4])}{more}")


def _depth(part: str, names: Collection[str]) -> int:
    layers = Counter(m[1] for name in names if (m := re.match(rf"{part}\.layers\.(\d+)\.", name)))
    # A stray tensor does not make a layer.
    return max(1, sum(2 * count > max(layers.values()) for count in layers.values()))


def _gemma_depth(names: Collection[str]) -> int:
    return max(_depth("language", names), _depth("expert", names))


def _affine(name: str, sizes: str, parameter: str) -> Iterator[Entry]:
    yield Entry(f"{name}.weight", sizes, f"{parameter}.weight")
    yield Entry(f"{name}.bias", sizes.split()[0], f"{parameter}.bias")


def _vision(depth: int) -> Iterator[Entry]:
    yield from _affine("vision.patch_embedding", "vision 3 patch patch", "vision.patches")
    yield Entry("vision.position_embedding.weight", "patches vision", "vision.positions")
    for i in range(depth):
        for name, sizes, parameter in (
            ("layer_norm1", "vision", f"norms.{2 * i}"),
            ("self_attn.q_proj", "vision vision", f"blocks.{i}.qkv"),
            ("self_attn.k_proj", "vision vision", f"blocks.{i}.qkv"),
            ("self_attn.v_proj", "vision vision", f"blocks.{i}.qkv"),
            ("self_attn.out_proj", "vision vision", f"blocks.{i}.out"),
            ("layer_norm2", "vision", f"norms.{2 * i + 1}"),
            ("mlp.fc1", "vision_mlp vision", f"blocks.{i}.up"),
            ("mlp.fc2", "vision vision_mlp", f"blocks.{i}.down"),
        ):
            yield from _affine(f"vision.layers.{i}.{name}", sizes, f"vision.{parameter}")
    yield from _affine("vision.post_layernorm", "vision", f"vision.norms.{2 * depth}")
    yield from _affine("projector", "language vision", "vision.projector")


def _gemma(part: str, depth: int, *, adaptive: bool, cache_only: bool) -> Iterator[Entry]:
    def norm(name: str, index: int) -> Iterator[Entry]:
        parameter = f"{part}.norms.{index}"
        if adaptive:
            yield from _affine(f"{name}.dense", f"3*{part} {part}", f"{parameter}.dense")
        else:
            unused = cache_only and index > 2 * (depth - 1)
            yield Entry(f"{name}.weight", part, None if unused else f"{parameter}.weight")

    for i in range(depth):
        yield from norm(f"{part}.layers.{i}.input_layernorm", 2 * i)
        yield from norm(f"{part}.layers.{i}.post_attention_layernorm", 2 * i + 1)
        for name, sizes, module in (
            ("self_attn.q_proj", f"queries {part}", "qkv"),
            ("self_attn.k_proj", f"head {part}", "qkv"),
            ("self_attn.v_proj", f"head {part}", "qkv"),
            ("self_attn.o_proj", f"{part} queries", "out"),
            ("mlp.gate_proj", f"{part}_mlp {part}", "gate_up"),
            ("mlp.up_proj", f"{part}_mlp {part}", "gate_up"),
            ("mlp.down_proj", f"{part} {part}_mlp", "down"),
        ):
            parameter: str | None = f"{part}.blocks.{i}.{module}.weight"
            if cache_only and i == depth - 1:
                parameter = f"{part}.last_kv.weight" if sizes.startswith("head") else None
            yield Entry(f"{part}.layers.{i}.{name}.weight", sizes, parameter)
    yield from norm(f"{part}.norm", 2 * depth)
