"""Several policies on one device: what they share, and updates while one of them serves."""

import time
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np
import torch

from pi0_model.checkpoint.load import Checkpoint
from pi0_model.checkpoint.stored import Piece, row_spans
from pi0_model.engine.engine import Engine
from pi0_model.engine.host import Host
from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.startup import start_engine
from pi0_model.errors import NotEnoughMemoryError
from testkit import full_size, reference
from testkit.fine_tunes import fine_tune
from testkit.gpu_checks import Finding, on_fastest_path
from testkit.serving_thread import ServingThread

if TYPE_CHECKING:
    from benchmarks.gpu.parts import Bench

_DTYPE = torch.bfloat16


class Policies:
    """A π0 base, which serves throughout, and the host that others start on."""

    def __init__(self, bench: "Bench", base: Checkpoint) -> None:
        self._bench, self.host = bench, Host()
        self.item = made_up_input(base.recipe, base.sizes, cameras=3, tokens=20)
        self.base = self.start("the base", base)
        self._actions = self.act(self.base)
        (self.alone_ms,) = self.milliseconds(self.base)

    def act(self, engine: Engine) -> np.ndarray:
        return engine.run([self.item]).actions

    def milliseconds(self, *engines: Engine) -> np.ndarray:
        """Medians. They run in turn, so none finds its weights in a cache."""

        def timed(engine: Engine) -> float:
            started = time.perf_counter()
            self.act(engine)
            return 1e3 * (time.perf_counter() - started)

        return np.median([[*map(timed, engines)] for _ in range(self._bench.repeats)], axis=0)

    def start(self, label: str, checkpoint: Checkpoint, in_slice=None, **options) -> Engine:
        started = time.perf_counter()
        engine, _ = self.host.start(checkpoint, self._bench.device, _DTYPE, in_slice, **options)
        print(f"{label}: ready in {time.perf_counter() - started:.1f} s; {self.memory()}")
        self._bench.check([on_fastest_path(engine)])
        return engine

    def memory(self) -> str:
        weights = f"{self.host.weight_bytes() / 2**30:.2f} GiB of weights"
        if not self._bench.on_gpu:
            return weights
        free, total = torch.cuda.mem_get_info()
        return (
            f"{weights}, {torch.cuda.memory_reserved() / 2**30:.2f} held by torch (at most "
            f"{torch.cuda.max_memory_reserved() / 2**30:.2f}), {(total - free) / 2**30:.2f} in use"
        )

    def while_serving(self, update):
        """Return `update(in_slice)`. The base's batches take half of the time meanwhile."""
        with ServingThread(partial(self.act, self.base), slack=self.alone_ms / 1e3) as serving:
            result = update(serving.in_slice)
        if serving.slices:  # a CPU needs none to stop an engine
            asked, took = 1e3 * np.array(serving.slices).T
            print(
                f"     {len(took)} slices, {took.sum() / 1e3:.1f} s in all: {_spread(took)}; "
                f"at most {(took - asked).max():.0f} ms longer than asked for"
            )
        batches = 1e3 * np.array(serving.batch_seconds)
        print(f"     {len(batches)} batches meanwhile: {_spread(batches)}")
        error = np.abs(np.stack([*serving.results, self.act(self.base)]) - self._actions).max()
        self._bench.check([Finding("the base's actions, during and after", error, 0)])
        return result


def policies(bench: "Bench") -> None:
    pi0 = _on_the_host(bench, "pi0")
    served = Policies(bench, pi0)
    first = served.start("a fine-tune", fine_tune(pi0, 1))
    held, tuned = served.host.weight_bytes(), fine_tune(pi0, 2)
    second = served.while_serving(partial(served.start, "a fine-tune, live", tuned))
    times = served.milliseconds(served.base, first, second)
    each = ", ".join(f"{ms:.2f} ms ({ms / served.alone_ms - 1:+.1%})" for ms in times)
    print(f"     the base alone took {served.alone_ms:.2f} ms; it and the fine-tunes take {each}")

    actions = served.act(second)
    print("stopping that fine-tune, live")
    served.while_serving(partial(served.host.stop, second))
    print(f"     {served.memory()}")
    alone = start_engine(lambda: tuned.load_model(bench.device, _DTYPE)[0], tuned.recipe)
    error = np.abs(served.act(alone) - actions).max()
    bench.check([Finding("a live fine-tune against itself alone", error, 0)])
    served.host.stop(alone)

    # With a backbone of its own, as the real one has. One batch size keeps the tuning short.
    pi05 = fine_tune(_on_the_host(bench, "pi05"), 1, expert_only=False)
    if bench.on_gpu:
        print("π0.5, live, with 1 GiB to spare")
        is_refused = served.while_serving(partial(_is_refused, served, pi05))
        bench.check([Finding("starts that should not fit", not is_refused, 0)])
    bench.check([Finding("bytes of weights left behind", served.host.weight_bytes() - held, 0)])
    served.while_serving(partial(served.start, "π0.5, live", pi05, max_batch=1))


def _is_refused(served: Policies, checkpoint: Checkpoint, in_slice) -> bool:
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        served.start("π0.5", checkpoint, in_slice, max_batch=1)
    except NotEnoughMemoryError as error:
        print(f"     {str(error)[:80]}; then {served.memory()}")
        return True
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return False


def _on_the_host(bench: "Bench", kind: str) -> Checkpoint:
    """As if its file were in the page cache, so that reading it asks nothing of the device."""
    if bench.tiny:
        return reference.open_reference(f"lerobot_{kind}", num_steps=2)

    def in_pieces(tensor):
        values = tensor.pieces[0].read().cpu()
        spans = row_spans(slice(0, len(values)), values[0].numel())
        pieces = (Piece(partial(values.__getitem__, rows), itemgetter(rows)) for rows in spans)
        return replace(tensor, pieces=tuple(pieces))

    drawn = full_size.in_memory(kind, str(bench.device))
    return replace(drawn, tensors={name: in_pieces(t) for name, t in drawn.tensors.items()})


def _spread(ms: np.ndarray) -> str:
    return f"median {np.median(ms):.1f}, p99 {np.percentile(ms, 99):.1f}, longest {ms.max():.1f} ms"
