import os
import subprocess
import sys

import pytest

from edgecdl_runtime.system.cores import usable_cores


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a", {"a/cpu.max": "10000 100000"}, 1),
        ("4:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("4:cpu,cpuacct:/\n3:memory:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_physical_cores_count_up_to_the_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    files = {"cpu,cpuacct/cpu.cfs_period_us": "100000", **files}
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for cpu in range(16):
        name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        tree[name] = f"{cpu % 8},{cpu % 8 + 8}"
    for name, text in {"proc/self/cgroup": groups, **tree}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == expected


def test_no_thread_leaves_the_cpus_that_the_process_was_given(learnt, day):
    program = """
import os, sys
os.sched_setaffinity(0, {int(sys.argv[1])})
from edgecdl_runtime import Classifier
(classifier := Classifier(sys.argv[2])).predict(sys.argv[3])
print(*{cpu for task in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(task))})
"""
    cpu = str(min(os.sched_getaffinity(0)))
    command = [sys.executable, "-c", program, cpu, learnt / "model.edgecdl", day / "rows/0.png"]
    assert subprocess.check_output(command, text=True).split() == [cpu]
