"""How far correct paths are from the start-up check's limits, with the kernels' sums emulated.

python -m benchmarks.check_margins demo --seeds 200
python -m benchmarks.check_margins pi0 --seeds 1
"""

import argparse

import numpy as np
import torch

from pi0_model.backends.backend import STAGES
from pi0_model.backends.fp8 import Fp8
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.buckets import Buckets
from pi0_model.engine.check import Check
from pi0_model.engine.engine import Engine
from pi0_model.engine.plan import Plan
from pi0_model.engine.weights import Weights
from pi0_model.engine.workspace import workspace_for
from testkit import full_size
from testkit.float32_sums import Float32Sums, like_the_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", choices=["demo", "pi0", "pi05", "pi0_fast"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--layers", type=int, help="of full-size random weights")
    parser.add_argument("--int8", action="store_true", help="too; it needs x86 with VNNI")
    arguments = parser.parse_args()
    checkpoint = (
        open_checkpoint("demo")
        if arguments.policy == "demo"
        else full_size.in_memory(arguments.policy, "cpu", arguments.layers)
    )
    BACKENDS["sums"] = Float32Sums()
    weights = Weights(lambda: checkpoint.load_model(torch.device("cpu"), torch.bfloat16)[0])
    recipe, buckets = checkpoint.recipe, Buckets.covering(checkpoint.recipe, 1)
    checks = [Check(weights.plain(), recipe, buckets, False, n) for n in range(arguments.seeds)]
    forms = {"bfloat16": None, "FP8 in blocks": Fp8(), "FP8 by rows": Fp8(emulates_kernels=False)}
    int8 = Plan("int8", dict.fromkeys(STAGES, ("int8",)))
    for name, fp8 in (forms | {"int8": None} if arguments.int8 else forms).items():
        if fp8:
            BACKENDS["fp8"] = fp8
        plan = int8 if name == "int8" else like_the_kernels(checkpoint.sizes, bool(fp8))
        workspace = workspace_for(weights.for_plan(plan), recipe, buckets.largest_first()[0])
        found = [check.warm_and_verify(Engine(workspace, buckets, plan)) for check in checks]
        (activations, velocity), allowed = np.max(found, 0), plan.tolerance(torch.bfloat16)
        print(
            f"{name}: activations {activations:.2e} of "
            f"{allowed.activations:.0e}; velocity {velocity:.1e} of {allowed.velocity:.0e}"
        )


if __name__ == "__main__":
    main()
