"""CPU and memory limits, read from a simulated /proc and cgroup file system."""

import pytest

from shardmill.core.parallel import fit_worker_count
from shardmill.core.system_limits import read_cpu_quota, read_memory_limit

GIB = 2**30
V2_MOUNT = "30 23 0:26 / {root}/v2 rw shared:4 - cgroup2 cgroup2 rw"
V1_MOUNTS = (
    "31 23 0:27 /pod {root}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 23 0:28 /pod {root}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 23 0:29 /pod {root}/memory rw - cgroup cgroup rw,memory\n" + V2_MOUNT
)
CASES = {
    "v2 container": (
        {"cgroup": "0::/", "v2/cpu.max": "200000 100000\n", "v2/memory.max": f"{GIB}\n"},
        V2_MOUNT,
        (2, GIB),
    ),
    "v2 nested": (
        {
            "cgroup": "0::/job/step/task",
            "v2/job/cpu.max": "150000 100000",
            "v2/job/step/cpu.max": "400000 100000",
            "v2/job/step/task/cpu.max": "max 100000",
            "v2/job/memory.max": 8 * GIB,
            "v2/job/step/memory.high": 4 * GIB,
            "v2/job/step/task/memory.max": "max",
            "v2/other/cpu.max": "1000 100000",
        },
        V2_MOUNT,
        (1.5, 4 * GIB),
    ),
    "v1 nested below the mounted root": (
        {
            "cgroup": "4:memory:/pod/app\n3:cpuset:/pod\n2:cpu,cpuacct:/pod/app\n0::/",
            "cpu/cpu.cfs_quota_us": "-1\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "cpu/app/cpu.cfs_quota_us": "300000\n",
            "cpu/app/cpu.cfs_period_us": "100000\n",
            "memory/app/memory.limit_in_bytes": 4 * GIB,
            "memory/app/memory.stat": f"cache 1\nhierarchical_memory_limit {2 * GIB}\n",
        },
        V1_MOUNTS,
        (3, 2 * GIB),
    ),
    "v1 unlimited": (
        {"cgroup": "4:memory:/", "memory/memory.limit_in_bytes": 9223372036854771712},
        V1_MOUNTS,
        (None, None),
    ),
    "no cgroups": ({}, "", (None, None)),
}


@pytest.mark.parametrize(("files", "mounts", "expected"), CASES.values(), ids=CASES)
def test_smallest_limit_on_group_path_applies(tmp_path, files, mounts, expected):
    root = tmp_path / "a b"
    mountinfo = mounts.format(root=str(root).replace(" ", r"\040"))
    for name, content in (files | {"mountinfo": mountinfo}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))
    assert (read_cpu_quota(root), read_memory_limit(root)) == expected


@pytest.mark.parametrize(
    ("memory_limit", "expected"), [(None, 64), (1000 * GIB, 64), (4 * GIB, 7), (GIB // 8, 1)]
)
def test_worker_count_fits_memory_limit(memory_limit, expected):
    assert fit_worker_count(64, memory_limit) == expected
