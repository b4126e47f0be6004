"""Fine-tunes of any checkpoint, made up while it is read."""

from dataclasses import replace
from functools import partial

from pi0_model.checkpoint.load import Checkpoint

_BACKBONE = ("vision.", "projector.", "language.")


def fine_tune(base: Checkpoint, number: int, expert_only: bool = True) -> Checkpoint:
    """Each trained tensor is a little larger, by a factor that depends on `number`."""

    def scaled(read):
        return read() * (1 + number / 128)

    trained = {
        name: replace(t, pieces=tuple(p._replace(read=partial(scaled, p.read)) for p in t.pieces))
        for name, t in base.tensors.items()
        if not (expert_only and name.startswith(_BACKBONE))
    }
    return replace(base, tensors={**base.tensors, **trained})
