"""openpi's JAX parameters as tensors in our layout, with LoRA merged."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce

from torch import Tensor

from pi0_model.checkpoint.openpi.orbax import Arrays, Part
from pi0_model.checkpoint.stored import LowRank, Piece, StoredTensor
from pi0_model.errors import SetupError

_VISION_BLOCK = "PaliGemma/img/Transformer/encoderblock/"
_VISION_ATTENTION = _VISION_BLOCK + "MultiHeadDotProductAttention_0/"
VISION_QUERY_BIAS = _VISION_ATTENTION + "query/bias"  # [layers, heads, head size]

# Their name: ours, and which of their axes make up each of ours. With {} in our name, their first
# axis is the layer; with several of our names, their next one picks among those.
Rule = tuple[tuple[str, ...], str]


def _affine(theirs: str, ours: str, kernel: str = "1 0", bias: str = "0") -> dict[str, Rule]:
    weight = "scale" if kernel == "0" else "kernel"
    return {
        f"{theirs}/{weight}": ((f"{ours}.weight",), kernel),
        f"{theirs}/bias": ((f"{ours}.bias",), bias),
    }


def _gemma(part: str, suffix: str) -> dict[str, Rule]:
    layers, ours = "PaliGemma/llm/layers/", part + ".layers.{}."
    q, k, v, o = (f"{ours}self_attn.{letter}_proj.weight" for letter in "qkvo")
    gate, up, down = (f"{ours}mlp.{word}_proj.weight" for word in ("gate", "up", "down"))
    rules: dict[str, Rule] = {
        f"{layers}attn/q_einsum{suffix}/w": ((q,), "02 1"),
        f"{layers}attn/kv_einsum{suffix}/w": ((k, v), "02 1"),
        f"{layers}attn/attn_vec_einsum{suffix}/w": ((o,), "2 01"),
        f"{layers}mlp{suffix}/gating_einsum": ((gate, up), "1 0"),
        f"{layers}mlp{suffix}/linear": ((down,), "1 0"),
    }
    for theirs, norm in (
        (f"{layers}pre_attention_norm{suffix}", f"{ours}input_layernorm"),
        (f"{layers}pre_ffw_norm{suffix}", f"{ours}post_attention_layernorm"),
        (f"PaliGemma/llm/final_norm{suffix}", f"{part}.norm"),
    ):
        rules[f"{theirs}/scale"] = (f"{norm}.weight",), "0"
        rules |= _affine(f"{theirs}/Dense_0", f"{norm}.dense")
    return rules


_RULES: dict[str, Rule] = {
    "PaliGemma/llm/embedder/input_embedding": (("language.embed_tokens.weight",), "0 1"),
    "PaliGemma/img/pos_embedding": (("vision.position_embedding.weight",), "01 2"),
    **_affine("PaliGemma/img/embedding", "vision.patch_embedding", "3 2 0 1"),
    **_affine(_VISION_BLOCK + "LayerNorm_0", "vision.layers.{}.layer_norm1", "0"),
    **_affine(_VISION_BLOCK + "LayerNorm_1", "vision.layers.{}.layer_norm2", "0"),
    **_affine(_VISION_ATTENTION + "query", "vision.layers.{}.self_attn.q_proj", "12 0", "01"),
    **_affine(_VISION_ATTENTION + "key", "vision.layers.{}.self_attn.k_proj", "12 0", "01"),
    **_affine(_VISION_ATTENTION + "value", "vision.layers.{}.self_attn.v_proj", "12 0", "01"),
    **_affine(_VISION_ATTENTION + "out", "vision.layers.{}.self_attn.out_proj", "2 01"),
    **_affine(_VISION_BLOCK + "MlpBlock_0/Dense_0", "vision.layers.{}.mlp.fc1"),
    **_affine(_VISION_BLOCK + "MlpBlock_0/Dense_1", "vision.layers.{}.mlp.fc2"),
    **_affine("PaliGemma/img/Transformer/encoder_norm", "vision.post_layernorm", "0"),
    **_affine("PaliGemma/img/head", "projector"),
    **_gemma("language", ""),
    **_gemma("expert", "_1"),
    **_affine("state_proj", "state_proj"),
    **_affine("action_in_proj", "action_in_proj"),
    **_affine("action_out_proj", "action_out_proj"),
    **_affine("time_mlp_in", "time_mlp_in"),
    **_affine("time_mlp_out", "time_mlp_out"),
    **_affine("action_time_mlp_in", "time_mlp_in"),
    **_affine("action_time_mlp_out", "time_mlp_out"),
}

_OPENPI_RANKS = {2048: 16, 1024: 32}  # of LoRA, by the model's width

Update = Callable[[Part], LowRank]


def has_lora(arrays: Arrays) -> bool:
    return any(name.endswith("lora_a") for name in arrays.shapes)


def has_lora_of_own_rank(arrays: Arrays) -> bool:
    """In openpi, alpha equals the rank. Whoever changed the rank may not have kept that."""
    return any(
        _OPENPI_RANKS.get(shape[-2], shape[-1]) != shape[-1]
        for name, shape in arrays.shapes.items()
        if re.search(r"/q_einsum(_1)?/lora_a$", name) and len(shape) > 1
    )


def in_our_layout(arrays: Arrays, lora_scale: float) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    unread, read_factor = dict(arrays.shapes), lru_cache(8)(arrays.read)
    for name in [name for name in unread if name in _RULES]:
        del unread[name]
        update = None
        factors = [re.sub("/w_", "/", f"{name}_lora_{letter}") for letter in "ab"]
        if all(factor in unread for factor in factors):
            _check_factors(name, arrays.shapes[name], *(unread.pop(factor) for factor in factors))
            update = partial(_lora_update, name, factors, read_factor, lora_scale)
        for ours, tensor in _split(arrays, name, update):
            if (first := tensors.setdefault(ours, tensor)) is not tensor:
                raise SetupError(f"tensors {first.name} and {name} are the same parameter")
    return tensors | {name: StoredTensor(name, shape, ()) for name, shape in unread.items()}


def _split(arrays: Arrays, name: str, update: Update | None) -> Iterator[tuple[str, StoredTensor]]:
    (names, axes), shape = _RULES[name], arrays.shapes[name]
    groups = [[int(axis) for axis in group] for group in axes.split()]
    order = [axis for group in groups for axis in group]
    is_stacked, picks = "{}" in names[0], len(names) > 1
    leading = is_stacked + picks
    if len(shape) != leading + len(order) or (picks and shape[1] != len(names)):
        raise SetupError(f"tensor {name} has the unexpected shape {list(shape)}")
    inner = shape[leading:]

    def place(part: Part, ours: Tensor) -> Tensor:
        theirs = ours.view([inner[axis] for axis in order]).movedim(list(range(len(order))), order)
        return theirs[part.block]

    our_shape = tuple(math.prod(inner[axis] for axis in group) for group in groups)
    for layer in range(shape[0] if is_stacked else 1):
        for pick, ours in enumerate(names):
            pieces = tuple(
                Piece(
                    partial(arrays.read_part, name, part),
                    partial(place, part),
                    partial(update, part) if update else None,
                    part.lane,
                    part.order,
                )
                for part in arrays.parts(name, (layer, pick)[:leading])
            )
            yield ours.format(layer), StoredTensor(name, our_shape, pieces)


def _check_factors(
    name: str, shape: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]
) -> None:
    if len(shape) < 2 or a[:-1] != shape[:-1] or b != (*shape[:-2], a[-1], shape[-1]):
        raise SetupError(f"the LoRA factors {list(a)} and {list(b)} do not fit {name}")


def _lora_update(
    name: str, factors: list[str], read: Callable[[str], Tensor], scale: float, part: Part
) -> LowRank:
    a, b = (read(factor)[part.layer] for factor in factors)
    *heads, rows, columns = part.block
    if "attn_vec_einsum" in name:  # openpi's contraction gives each head the sum of all heads' B
        b = reduce(Tensor.add, b.float()).expand_as(b)  # in one order on every processor
    scale = scale if "/attn/" in name else 1.0  # openpi never scales the MLP's
    return LowRank(a[(*heads, rows)], b[(*heads, slice(None), columns)], scale)
