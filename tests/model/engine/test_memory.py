"""The free memory, as Linux reports it on a machine and in containers."""

import math

import pytest

from pi0_model.engine import memory

MACHINE = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 500 kB\nHugePages_Total: 0\n"}


def version_2(folder, limit):
    return {
        f"sys/fs/cgroup/{folder}/memory.max": limit,
        f"sys/fs/cgroup/{folder}/memory.current": "700\n",
        f"sys/fs/cgroup/{folder}/memory.stat": "anon 600\nactive_file 60\ninactive_file 40\n",
    }


VERSION_1 = {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 6\ntotal_inactive_file 4\n",
}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", MACHINE | version_2(".", "max\n"), 500 * 1024),
        ("0::/\n", MACHINE | version_2(".", "1000\n"), 400),
        ("0::/pod/own\n", MACHINE | version_2("pod", "800\n") | version_2("pod/own", "max\n"), 200),
        ("4:memory:/docker/unseen\n1:cpu:/\n0::/\n", MACHINE | VERSION_1, 310),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_limit_counts(groups, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.available_memory() == expected
