"""Choosing a device, on made-up machines."""

import pytest
import torch

from pi0_model.engine import device
from pi0_model.errors import SetupError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")

CARD = "sys/bus/pci/devices/0000:01:00.0"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def with_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(device, "_ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return with_files


@pytest.mark.parametrize(
    ("name", "cause"), [("cuda:99", "no device cuda:99"), ("tpu", "auto, cpu")]
)
def test_a_device_that_is_not_there(machine, name, cause):
    with pytest.raises(SetupError, match=cause):
        device.choose_device(name)


@pytest.mark.parametrize(
    "files", [{}, {f"{CARD}/vendor": "0x8086\n", f"{CARD}/class": "0x030000\n"}]
)
def test_without_an_nvidia_gpu_auto_is_the_cpu(machine, files):
    machine(files)
    assert device.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    "files", [{"dev/nvidia0": ""}, {f"{CARD}/vendor": "0x10de\n", f"{CARD}/class": "0x030200\n"}]
)
@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_an_unusable_gpu_is_refused_with_its_cause_and_remedies(machine, files, name, monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    machine(files)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(SetupError, match=r"built without CUDA.*--device cpu"):
        device.choose_device(name)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)
    with pytest.raises(SetupError, match=r"is too old.*580 or newer.*--device cpu"):
        device.choose_device(name)
    assert device.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device("auto").type == "cpu"
