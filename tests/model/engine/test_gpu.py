"""The checks of `python -m benchmarks.gpu`. The full-size ones hold the model twice."""

import pytest
import torch

from testkit import gpu_checks, reference
from testkit.gpu_checks import Subject

GPU = torch.device("cuda", 0)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


def assert_passed(findings):
    assert not [str(finding) for finding in findings if not finding.passed]


@needs_gpu
@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_full_size_in_bfloat16(kind):
    assert_passed(gpu_checks.in_bfloat16(Subject(kind, GPU, tiny=False)))


@needs_gpu
def test_full_size_in_fp8():
    if not gpu_checks.has_fp8(GPU):
        pytest.skip("this GPU has no FP8")
    assert_passed(gpu_checks.in_fp8(Subject("pi0", GPU, tiny=False, fp8=True)))


@needs_gpu
def test_trained_weights_are_served_on_the_fastest_path():
    assert_passed(gpu_checks.with_trained_weights(GPU))


@needs_gpu
@pytest.mark.parametrize("dtype", reference.TOLERANCE)
@pytest.mark.parametrize("name", reference.NAMES)
def test_lerobots_actions(name, dtype):
    assert_passed(gpu_checks.against_lerobot(name, GPU, dtype))


@needs_gpu
def test_lerobots_token_ids():
    assert_passed(gpu_checks.fast_ids(GPU))


def test_a_rehearsal_on_the_cpu():
    subject = Subject("pi0", torch.device("cpu"), tiny=True, max_batch=2)
    assert_passed(gpu_checks.in_bfloat16(subject))
