"""What a process finds of its machine, read from control groups as Docker and systemd lay them out."""

import os
import subprocess
import sys

import pytest
import torch

from fedgraph import machine
from fedgraph.errors import InputError

V2 = "0::/system.slice/job\n"
V1 = "4:memory:/docker/abc\n3:cpuset:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"


def lay(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "12800000 100000\n"}, 64),
        (V2, {"system.slice/job/cpu.max": "800000 100000\n", "system.slice/cpu.max": "400000 100000\n"}, 4),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 3),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_cores_follow_the_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cores(lay(tmp_path, groups, files)) == expected


def test_memory_follows_the_control_group(tmp_path):
    assert machine.memory(lay(tmp_path / "a", V2, {"system.slice/memory.max": "1000000\n"})) == 1_000_000
    assert machine.memory(lay(tmp_path / "b", V1, {"memory/memory.limit_in_bytes": "2000000\n"})) == 2_000_000
    assert machine.memory(lay(tmp_path / "c", V2, {"memory.max": "max\n"})) == machine.memory(tmp_path) > 10**9


@pytest.mark.parametrize("allocate", [lambda: bytearray(2**60), lambda: torch.empty(2**58)])
def test_a_failed_allocation_names_the_settings_to_lower(allocate):
    with pytest.raises(InputError, match=r"memory ran out.*model\.hidden"), machine.explaining_lack_of_memory():
        allocate()


def test_other_errors_are_not_blamed_on_the_memory():
    with pytest.raises(RuntimeError, match="size"), machine.explaining_lack_of_memory():
        torch.ones(2) @ torch.ones(3)


@pytest.mark.slow
def test_thirty_partitions_train_with_256_open_files(command, tmp_path):
    command("partition", "data.nodes=300", "partition=random", "clients=30", "out=parts")
    simulate = [sys.executable, "-m", "fedgraph", "simulate", "data=partitions", "data.root=parts", "rounds=1"]
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *simulate, "model.layers=1"]
    done = subprocess.run(limited, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
