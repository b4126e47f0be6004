"""What every candidate compiles to, for GPUs that are not here.

`make test-kernels` runs these, on two Tritons.
"""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

pytest.importorskip("triton", reason="Triton is published for Linux only")

SHARED_KIB = {80: 163, 89: 99, 90: 227, 110: 227, 120: 99}
EVERY_BATCH = (1, 2, 4, 8)
WITH_A_PRODUCT = {
    *("project_qkv", "gated_mlp", "project", "split_product"),
    *("attend", "merge_and_project", "vision_attend"),
}
# Some of their tiles spill a few registers, and yet won a sweep on a Hopper GPU.
MOST_SPILLED_BYTES = {"attend": 96, "project_qkv": 48}
NEWEST, OLDEST = pytest.mark.kernels, pytest.mark.oldest_triton


@pytest.mark.parametrize(
    ("capability", "batches"),
    [
        pytest.param(80, (1,), marks=OLDEST),
        pytest.param(89, EVERY_BATCH, marks=NEWEST),
        pytest.param(90, EVERY_BATCH, marks=[NEWEST, OLDEST]),
        pytest.param(110, (1,), marks=NEWEST),
        pytest.param(120, EVERY_BATCH, marks=NEWEST),
    ],
    ids=str,
)
def test_candidates_at_real_sizes(capability, batches):
    if capability == 110 and Version(version("triton")) < Version("3.8"):
        pytest.skip("Triton compiles for Jetson Thor from 3.8 on")
    script, compiling = Path(__file__).with_name("compile_kernels.py"), {"TRITON_INTERPRET": "0"}
    command = [sys.executable, script, *map(str, (capability, *batches))]
    found = json.loads(subprocess.check_output(command, env=os.environ | compiling))
    for name, candidates in found.items():
        fitting = [
            kernels
            for kernels in candidates
            if all(kernel["shared"] <= SHARED_KIB[capability] * 1024 for kernel in kernels)
        ]
        if capability == 90:
            assert fitting == candidates, name
        if "prefetch" not in name:  # which is compiled with the likeliest tiles only
            assert any(not any(k["spilled"] for k in kernels) for kernels in fitting), name
        for kernel in (kernel for kernels in fitting for kernel in kernels):
            check_instructions(kernel, name, capability)


def check_instructions(kernel, name, capability):
    products, about = kernel["products"], (name, kernel)
    assert bool(products) == (kernel["name"] in WITH_A_PRODUCT), about
    if "fp8" in name and capability != 110:  # whose instruction does not name its format
        assert all("e4m3.e4m3" in product for product in products), about
    if capability == 90:
        assert kernel["spilled"] <= MOST_SPILLED_BYTES.get(kernel["name"], 0), about
        if "expert" not in name:  # wgmma takes 64 rows, which is more than some of its tiles have
            assert all(product.startswith("wgmma") for product in products), about
    assert kernel["waits"] == (capability >= 90), about
    if kernel["waits"]:  # an earlier kernel may still be running
        prefetches = "prefetch" in name and bool(products)
        assert kernel["before_wait"] == (["prefetch"] if prefetches else []), about
