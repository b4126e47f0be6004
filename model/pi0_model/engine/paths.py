"""The plans that start-up tries. Each is a path: one way from an observation to its output."""

from pi0_model.backends.backend import Stage, Target
from pi0_model.engine.plan import Plan
from pi0_model.errors import SetupError
from pi0_model.recipe import Recipe

_NO_BACKWARD_PASS = ("int8", "int8-fused", "onednn", "triton")
_IN_FP8 = {"triton-mlp": "triton-fp8-mlp"}


def paths(
    target: Target,
    recipe: Recipe,
    compile: bool | None,
    fp8: bool = False,
    fp8_vision: bool = False,
    int8: bool = False,
) -> list[Plan]:
    """Fastest first. With `compile` unset, a GPU compiles, and a CPU only for `int8`."""
    fp8 = fp8 or fp8_vision
    decodes = target.sizes.expert is None  # and so its last stage runs the language model
    needs_gradients = recipe.rtc_mode == "exact" and not decodes

    def path(name: str, *names: str, graphs: bool = False) -> Plan:
        language = ("fp8", *(_IN_FP8.get(n, n) for n in names)) if fp8 else names
        vision = language if fp8_vision else names
        expert = tuple(n for n in names if not (needs_gradients and n in _NO_BACKWARD_PASS))
        backends: dict[Stage, tuple[str, ...]] = {
            "vision": ("padded", *vision) if target.on_gpu or fp8_vision else vision,
            "prefix": language,
            "denoise": language if decodes else expert,
        }
        if fp8:
            name += ", FP8" if target.on_gpu else ", emulated FP8"
            name += " with vision" if fp8_vision else ""
        return Plan(name, backends, graphs)

    if int8:
        if fp8:
            raise SetupError("choose one of --int8, which is for a CPU, and --fp8, for a GPU")
        fused, eager = path("compiled, int8", "int8-fused"), path("eager, int8", "int8")
        if compile is not None:
            return [fused if compile else eager]
        return [fused, eager] if all(b.suits(target) for b in fused.all_backends()) else [eager]
    if target.on_gpu:
        kernels = "compiled", "triton-mlp", "triton"
        plans = [
            path("compiled, CUDA graphs, tuned kernels", *kernels, graphs=True),
            path("compiled, CUDA graphs", "compiled", graphs=True),
            path("CUDA graphs", graphs=True),
            path("eager"),
        ]
    elif compile:
        plans = [path("compiled", "compiled")]
    else:
        plans = (
            [path("eager")] if fp8 else [path("eager, prepacked weights", "onednn"), path("eager")]
        )
    return [
        plan
        for plan in plans
        if compile in (None, plan.compiled) and all(b.suits(target) for b in plan.all_backends())
    ]
