"""Building the fastest engine that agrees with the plain path on this device."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from pi0_model.backends import compiled, onednn
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.engine import Engine, Plan
from pi0_model.engine.last_stages import workspace_for
from pi0_model.engine.probes import probe_for, relative_error
from pi0_model.engine.quantize import check_fp8, to_fp8
from pi0_model.errors import SetupError
from pi0_model.network.model import Model, Pi0
from pi0_model.network.ops import PLAIN, Ops
from pi0_model.network.siglip import VisionBlock
from pi0_model.recipe import Recipe

log = logging.getLogger(__name__)

# Relative L2 of the normalised actions.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
FP8_TOLERANCE = 5e-2  # from the plain path in bfloat16


def start_engine(
    model: Model,
    recipe: Recipe,
    *,
    compile: bool | None = None,
    max_batch: int | None = None,
    fp8: bool = False,
) -> Engine:
    """Warm and checked. With `compile` unset, a path that fails gives way to a slower one."""
    startup = Startup(model, recipe, max_batch, fp8)
    *preferred, last = startup.plans(compile)
    for make_plan in preferred:
        try:
            return startup.verified(make_plan)
        except Exception as error:  # no C compiler, too little memory, a wrong kernel, ...
            log.error("falling back to a slower path: %s", _summary(error))
    try:
        return startup.verified(last)
    except Exception as error:
        hint = "; --no-compile serves without compiling" if compile else ""
        raise SetupError(f"the engine cannot start: {_summary(error)}{hint}") from error


class Startup:
    def __init__(
        self, model: Model, recipe: Recipe, max_batch: int | None = None, fp8: bool = False
    ) -> None:
        self._model, self._recipe, self._fp8 = model, recipe, fp8
        if fp8:
            check_fp8(model)
        self._on_gpu = model.embedding.is_cuda
        if self._on_gpu:
            torch.cuda.set_device(model.embedding.device)
        # Kernels and packed weights have no backward pass.
        self._needs_gradients = recipe.rtc_mode == "exact"
        self._tolerance = FP8_TOLERANCE if fp8 else TOLERANCE[model.embedding.dtype]
        # One observation already fills a CPU, so a batch there only makes every robot wait.
        self.buckets = Buckets.covering(recipe, max_batch or (8 if self._on_gpu else 1))
        self._every = self.buckets.largest_first()
        self.workspace = workspace_for(model, recipe, self._every[0])
        self.sampler = sampler = self.workspace.sampler

        # Each graph is checked. A CPU runs the same code for every shape, and at seconds a chunk.
        checked = self._every if self._on_gpu else [self._every[-1]._replace(batch=1)]
        log.info("running the plain path, for comparison")
        self._probes = {
            b[1:]: probe_for(recipe, model.sizes, b) for b in self._every if b.batch == 1
        }
        self._expected = {
            b[1:]: sampler.witness(self._probes[b[1:]]) for b in checked if b.batch == 1
        }
        if not all(np.isfinite(actions).all() for actions in self._expected.values()):
            raise SetupError("the weights give actions that are not finite")
        if fp8:
            to_fp8(model)

    def plans(self, compile: bool | None) -> list[Callable[[], Plan]]:
        """What to try, fastest first."""
        eager = [self.eager]
        if onednn.is_available(self.sampler.device, self.sampler.dtype) and not self._fp8:
            eager.insert(0, self.prepacked)
        if compile is False or (compile is None and not self._on_gpu):
            return list(eager)
        fast = [self.compiled]
        if self._on_gpu:
            fast = [self.with_graphs]
            if self.sampler.dtype == torch.bfloat16:
                fast.insert(0, self.with_kernels)
        return [*fast] if compile else [*fast, *eager]

    def eager(self) -> Plan:
        onednn.unpack(self._model)
        return Plan("eager")

    def prepacked(self) -> Plan:
        onednn.pack(self._model.vision, self._model.language)
        if isinstance(self._model, Pi0) and not self._needs_gradients:
            onednn.pack(self._model.expert)
        last_ops = PLAIN if self._needs_gradients else None
        return Plan("eager, prepacked weights", ops=onednn.OPS, last_ops=last_ops)

    def compiled(self) -> Plan:
        vision_block = compiled.compile_function(VisionBlock.forward)
        ops = compiled.compile_ops(PLAIN.attend if self._on_gpu else onednn.attend)
        return Plan("compiled", vision_block, ops, compiled=True)

    def with_graphs(self) -> Plan:
        return replace(self.compiled(), name="compiled, CUDA graphs", graphs=True)

    def with_kernels(self) -> Plan:
        from pi0_model.backends.triton.tiles import supports
        from pi0_model.engine.tuning import (
            tune,  # Triton comes only with a CUDA build of torch
        )

        plan, sizes = self.with_graphs(), self._model.sizes
        if not supports(sizes):
            return plan
        log.info("compiling, and tuning kernels")
        usual = sum(camera.use != "empty" for camera in self._recipe.model_cameras)
        usual += len(self._recipe.black_slots)
        # Decoding one token is bound by reading the weights, which cuBLAS already does well.
        has_kernels = isinstance(self._model, Pi0) and not self._needs_gradients
        stages = ["denoise", "prefix"] if has_kernels else ["prefix"]
        text = self.buckets.texts[len(self.buckets.texts) // 2]
        tuned: dict[tuple[str, int], Ops] = {}
        for batch in self.buckets.batches:
            bucket = Bucket(batch, max(usual, 1), text)
            tuned |= tune(
                self.workspace, plan.ops, stages, bucket, self._probes[bucket[1:]], self._tolerance
            )
        return replace(plan, name=f"{plan.name}, tuned kernels", tuned=tuned)

    @torch.no_grad()
    def verified(self, make_plan: Callable[[], Plan]) -> Engine:
        plan = make_plan()
        if self._fp8:
            plan = replace(plan, name=f"{plan.name}, {'FP8' if self._on_gpu else 'emulated FP8'}")
        engine = Engine(self.workspace, self.buckets, plan)
        worst = max(self._errors(engine))
        if worst > self._tolerance:
            raise SetupError(
                f"the path '{engine.plan.name}' differs from the plain one by {worst:.1e}, "
                f"where {self._tolerance:.0e} is allowed"
            )
        log.info("engine: %s; within %.1e of the plain path", engine.plan.name, worst)
        engine.finish_warm_up(self._probes[self._every[-1][1:]])
        return engine

    def _errors(self, engine: Engine) -> Iterator[float]:
        """Run every bucket that needs warming or checking."""
        buckets = [b for b in self._every if engine.plan.compiled or b[1:] in self._expected]
        last_report = 0.0
        for done, bucket in enumerate(buckets):
            if time.monotonic() - last_report > 5:
                last_report = time.monotonic()
                log.info(
                    "warming up (%s): shape %d of %d", engine.plan.name, done + 1, len(buckets)
                )
            # Other shapes' probes as batch-mates, so that a mix-up between rows shows.
            shapes = [s for s in self._expected if s[0] <= bucket.cameras and s[1] <= bucket.text]
            shapes = [bucket[1:], *(shapes[-i % len(shapes)] for i in range(1, bucket.batch))]
            probes = [self._probes[shape] for shape in shapes]
            engine.run(probes)
            for shape, actions in zip(shapes, self.workspace.witness(len(probes)), strict=True):
                if shape in self._expected:
                    yield relative_error(actions, self._expected[shape])


def _summary(error: Exception) -> str:
    text = " ".join(str(error).split())[:600]
    return text if isinstance(error, SetupError) else f"{type(error).__name__}: {text}"
