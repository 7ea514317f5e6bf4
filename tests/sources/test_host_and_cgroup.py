"""The readers of /proc and /sys, on small trees behind a root."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from devwatch.sources.cgroup import read_cgroup
from devwatch.sources.host import Host
from tests.support import GiB, write

V2_MOUNT = "30 24 0:27 {root} /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
HYBRID_MOUNTS = (
    "31 30 0:28 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "43 30 0:40 {root} /sys/fs/cgroup/memory rw shared:19 - cgroup cgroup rw,memory\n"
)
V1_NO_LIMIT = 9223372036854771712


def table(**fields):
    return "".join(f"{key} {value}\n" for key, value in fields.items())


def v2(root, path, limit, usage, **stat):
    folder = root / "sys/fs/cgroup" / path
    write(folder / "memory.max", f"{limit}\n")
    write(folder / "memory.current", f"{usage}\n")
    write(folder / "memory.stat", table(**{"inactive_file": 0, "active_file": 0} | stat))
    return folder


def v1(root, path, limit, usage, **stat):
    folder = root / "sys/fs/cgroup/memory" / path
    write(folder / "memory.limit_in_bytes", f"{limit}\n")
    write(folder / "memory.usage_in_bytes", f"{usage}\n")
    write(folder / "memory.stat", table(**{"total_inactive_file": 0, "total_active_file": 0} | stat))


def member_of(root, path, version=2, mount_root="/"):
    write(root / "proc/self/cgroup", f"0::{path}\n" if version == 2 else f"11:memory:{path}\n0::/\n")
    write(root / "proc/self/mountinfo", (V2_MOUNT if version == 2 else HYBRID_MOUNTS).format(root=mount_root))


def figures(root, **options):
    reading = read_cgroup(root=root, **options)
    return reading and (reading.pool, reading.total, reading.free)


def test_host_free_is_what_is_available_and_zero_is_real(tmp_path):
    write(
        tmp_path / "proc/meminfo", "MemTotal: 1000 kB\nMemFree: 300 kB\nMemAvailable: 0 kB\nSwapFree: 50 kB\n"
    )
    write(tmp_path / "proc/spl/kstat/zfs/arcstats", "c_min 4 1000\nsize 4 9000\ndata_size 4 7000\n")
    write(tmp_path / "proc/pressure/memory", "some avg10=12.50 avg60=0.00\nfull avg10=1.00 avg60=0.00\n")
    reading = Host(tmp_path).read()
    assert (reading.total, reading.free, reading.reclaimable, reading.pressure) == (
        1024000,
        0,
        51200 + 8000,
        12.5,
    )


def test_an_unreadable_host_is_unknown_with_a_reason(tmp_path):
    write(tmp_path / "proc/meminfo", "MemTotal: 1000 kB\n")
    reading = Host(tmp_path).read()
    assert (reading.free, reading.pressure) == (None, None)
    assert "MemAvailable" in reading.reason


def test_page_cache_is_free_and_shmem_is_not(tmp_path):
    member_of(tmp_path, "/job")
    v2(
        tmp_path,
        "job",
        100 * GiB,
        98 * GiB,
        file=90 * GiB,
        shmem=10 * GiB,
        active_file=70 * GiB,
        inactive_file=10 * GiB,
    )
    assert figures(tmp_path) == ("/job", 100 * GiB, 82 * GiB)


def test_the_level_with_the_least_headroom_counts(tmp_path):
    member_of(tmp_path, "/parent/leaf")
    v2(tmp_path, "parent", 1000, 950)
    v2(tmp_path, "parent/leaf", 500, 100)
    assert figures(tmp_path) == ("/parent", 1000, 50)


def test_slurm_on_v2_has_its_limits_on_ancestors(tmp_path):
    member_of(tmp_path, "/job_4/step_0/user/task_0")
    write(
        v2(tmp_path, "job_4", 1835008000, 5660672, inactive_file=499712, active_file=16384) / "memory.high",
        "1835008000\n",
    )
    v2(tmp_path, "job_4/step_0", "max", 5300224)
    v2(tmp_path, "job_4/step_0/user", 1835008000, 4030464)
    v2(tmp_path, "job_4/step_0/user/task_0", "max", 4063232)
    assert figures(tmp_path) == ("/job_4", 1835008000, 1829863424)
    assert read_cgroup(root=tmp_path).throttle_at == 1835008000


def test_slurm_on_hybrid_mounts_uses_v1(tmp_path):
    member_of(tmp_path, "/job_10/task_0", version=1)
    v1(tmp_path, "job_10", 2147483648, 356352, inactive_file=0, total_inactive_file=4096)
    v1(tmp_path, "job_10/task_0", V1_NO_LIMIT, 356352, hierarchical_memory_limit=2147483648)
    assert figures(tmp_path) == ("/job_10", 2147483648, 2147131392)


def test_a_container_sees_its_own_level_at_the_mount_point_and_a_hidden_parents_limit(tmp_path):
    member_of(tmp_path, "/docker/abc", version=1, mount_root="/docker/abc")
    v1(tmp_path, "", V1_NO_LIMIT, 100, hierarchical_memory_limit=700)
    assert figures(tmp_path) == ("/docker/abc", 700, 600)


def test_without_a_limit_there_is_no_reading(tmp_path):
    member_of(tmp_path, "/job")
    write(v2(tmp_path, "job", "max", 100) / "memory.low", "50\n")
    assert figures(tmp_path) is None


@pytest.mark.parametrize(
    ("swap_max", "host_swap", "swap"), [("max", 500, 500), (300, 500, 200), (0, 500, 0), ("max", 0, 0)]
)
def test_slab_and_the_swap_that_a_job_may_use_are_reclaimable(tmp_path, swap_max, host_swap, swap):
    member_of(tmp_path, "/job")
    folder = v2(tmp_path, "job", 1000, 900, slab_reclaimable=40)
    write(folder / "memory.swap.max", f"{swap_max}\n")
    write(folder / "memory.swap.current", "100\n")
    assert read_cgroup(root=tmp_path, host_swap_free=host_swap).reclaimable == 40 + swap


def test_a_page_that_is_both_in_ram_and_in_swap_is_used_only_once(tmp_path):
    write(tmp_path / "proc/meminfo", "MemTotal: 9 kB\nMemAvailable: 0 kB\nSwapCached: 2 kB\nSwapFree: 1 kB\n")
    assert Host(tmp_path).read().reclaimable == 3072
    member_of(tmp_path, "/job")
    v2(tmp_path, "job", 1000, 1000, swapcached=70)
    assert read_cgroup(root=tmp_path, host_swap_free=5).reclaimable == 75


def test_a_parents_swap_limit_binds_its_children(tmp_path):
    member_of(tmp_path, "/parent/leaf")
    parent = v2(tmp_path, "parent", "max", 900)
    write(parent / "memory.swap.max", "0\n")
    write(parent / "memory.swap.current", "0\n")
    v2(tmp_path, "parent/leaf", 1000, 900)
    assert read_cgroup(root=tmp_path, host_swap_free=500).reclaimable == 0


FILES = ["proc/meminfo", "proc/self/cgroup", "proc/self/mountinfo"] + [
    f"sys/fs/cgroup/job/memory.{name}" for name in ("max", "current", "stat", "high", "pressure", "swap.max")
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(FILES), st.binary() | st.text("0123456789:-/ \nmax\\\0").map(str.encode))
def test_garbage_in_a_kernel_file_gives_a_sane_reading_or_a_reason(tmp_path, name, content):
    member_of(tmp_path, "/job")
    v2(tmp_path, "job", 1000, 900)
    (tmp_path / name).write_bytes(content)
    for reading in filter(None, [Host(tmp_path).read(), read_cgroup(root=tmp_path, host_swap_free=1)]):
        assert reading.reason if reading.free is None else 0 <= reading.free <= reading.total
