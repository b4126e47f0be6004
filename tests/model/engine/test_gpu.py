"""The checks of `python -m benchmarks.gpu`. The full-size ones hold the model twice."""

import subprocess
import sys

import pytest
import torch

from testkit import gpu_checks, reference
from testkit.gpu_checks import Subject

GPU = torch.device("cuda", 0)
A_GPU_MACHINE_MAY_LACK = ("grpc", "pydantic", "pi0_server", "tensorstore", "xxhash", "zstandard")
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


def rehearse(tmp_path, *arguments, absent=A_GPU_MACHINE_MAY_LACK):
    start = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    start += "; from benchmarks.gpu.__main__ import main; main()"
    flags = ["--device", "cpu", "--tiny", "--out", tmp_path / "saved.txt"]
    command = [sys.executable, "-c", start, *flags, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    assert (tmp_path / "saved.txt").read_text() == result.stdout
    return result.returncode, result.stdout


@pytest.mark.slow
def test_a_rehearsal_of_the_benchmark(tmp_path):
    parts = ("checks", "profile", "fast", "exact", "server", "policies", "references")
    status, printed = rehearse(tmp_path, *parts)
    assert status == 0, printed
    assert printed.count("against LeRobot") == 12 and "the server cannot run here" in printed


def test_a_rehearsal_through_a_server(tmp_path):
    status, printed = rehearse(tmp_path, "server", absent=())
    assert status == 0 and "through the client: " in printed, printed


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--minutes", "0.0001"], 3, "go on with: python -m benchmarks.gpu fast exact"),
        (["--device", "abacus"], 1, "failed: fast exact"),
    ],
)
def test_the_benchmark_says_what_failed_and_what_is_left(tmp_path, arguments, status, words):
    found, printed = rehearse(tmp_path, "fast", "exact", *arguments)
    assert found == status and words in printed
