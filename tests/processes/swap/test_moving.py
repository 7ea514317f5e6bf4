"""What moves, what stays, and what becomes of the disk space."""

import mmap
import os
import stat
import subprocess
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwatch.processes.swap.memory import without
from devwatch.processes.swap.outcomes import Reason
from devwatch.processes.swap.pieces import CELL
from devwatch.sources import kernel_files
from tests.processes.swap.jobs import Job, move, preloading, started_swap
from tests.support import MiB, write

KINDS = {
    "one huge allocation": "kept = [data(40 * MiB)]",
    "mapped chunks": "kept = [data(MiB // 4) for _ in range(160)]",
    "the main heap": "kept = [data(10_000) for _ in range(4200)]",
    "a thread's heap": """
        kept = []
        thread = threading.Thread(target=lambda: kept.extend(data(10_000) for _ in range(4200)))
        thread.start()
        thread.join()
    """,
}

# Like Debian's Python, it is not position independent, so its heap lies in the first GiB or two.
AS_LARGE_AS_ITS_HEAPS_ADDRESS = """
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(void) {
    for (int count = 0; count < 1024; count++) *(char *)malloc(64 << 10) = 1;
    memset(malloc((size_t)sbrk(0) - (1 << 20)), 1, 32 << 20);
    write(1, "ready\\n", 6);
    pause();
}
"""


def share(pid):
    return kernel_files.field(kernel_files.read(f"/proc/{pid}/smaps_rollup"), "Pss_Anon")


@pytest.mark.parametrize("kind", KINDS)
def test_what_malloc_holds_leaves_ram_and_reads_back(swap, job, kind):
    job(KINDS[kind])
    before = share(job.pid)
    outcome = move(swap, job)
    assert 40 * MiB <= outcome.moved <= before
    assert share(job.pid) < 6 * MiB
    assert 40 * MiB <= outcome.swapped <= outcome.disk_bytes == outcome.written <= before
    assert outcome.reason == Reason.TOO_LITTLE_MOVABLE
    assert job("all(map(is_right, kept))")
    assert share(job.pid) < 8 * MiB, "reading it back must not undo the round"


def test_plain_objects_move(swap, job):
    job("kept = [index / 3 for index in range(10**6)]")
    assert move(swap, job).moved > 36 * MiB
    assert job("all(value == index / 3 for index, value in enumerate(kept))")


def test_a_round_moves_what_is_wanted_and_at_most_a_piece_more(swap, job):
    job("kept = data(100 * MiB)")
    outcome = move(swap, job, 20 * MiB)
    assert outcome.reason is None
    assert 20 * MiB <= outcome.moved <= 20 * MiB + CELL


def test_an_allocation_moves_while_it_is_being_filled(swap, job):
    job("start = libc.calloc(1024, MiB)")
    for part in range(3):
        job(f"ctypes.memset(start + {part} * 21 * MiB, {part + 1}, 21 * MiB)")
        outcome = move(swap, job)
        assert outcome.moved >= 20 * MiB
    assert outcome.disk_bytes < 80 * MiB, "what was never touched takes no disk"
    counts = (
        "[ctypes.string_at(start + part * 21 * MiB, 21 * MiB).count((part + 1) % 4) for part in range(4)]"
    )
    assert job(counts) == [21 * MiB] * 4


def test_a_size_is_not_taken_for_the_heaps_address(swap, start, tmp_path):
    source = write(tmp_path / "job.c", AS_LARGE_AS_ITS_HEAPS_ADDRESS)
    subprocess.run(["cc", "-no-pie", "-o", tmp_path / "job", source], check=True)
    job = start(tmp_path / "job")
    job.wait_for_output("ready")
    assert move(swap, job).moved > 32 * MiB
    assert share(job.pid) < 4 * MiB


@pytest.mark.parametrize("mib", [1, 40])
def test_realloc_grows_what_has_moved(swap, job, mib):
    job(f"kept = [data({mib * MiB // 4099 * 4099}) for _ in range(2)]")
    move(swap, job)
    job("for each in kept: each += data(30 * MiB)")
    assert move(swap, job).moved >= 58 * MiB
    assert job("all(map(is_right, kept))")


def test_aligned_memory_moves_after_realloc(swap, job):
    job("""
        start = ctypes.c_void_p()
        libc.posix_memalign(ctypes.byref(start), 64, MiB)
        start = libc.realloc(start, 20 * MiB)
        ctypes.memset(start, 5, 20 * MiB)
    """)
    assert move(swap, job).moved > 19 * MiB
    assert job("ctypes.string_at(start, 20 * MiB).count(5)") == 20 * MiB


def test_what_has_come_back_moves_last(swap, job):
    hot = job("hot = data(32 * MiB); address(hot)")
    move(swap, job)
    cold = job("hot.reverse(); cold = data(64 * MiB); address(cold)")
    outcome = move(swap, job, 32 * MiB)
    assert outcome.returned >= 31 * MiB
    assert outcome.written <= job.swapped(cold, 64 * MiB) + MiB
    again = move(swap, job)
    assert job.swapped(hot, 32 * MiB) > 31 * MiB
    assert job.held < 8 * MiB
    assert again.disk_bytes < 106 * MiB, "its first copy is freed"
    assert job("hot.reverse(); is_right(hot) and is_right(cold)")


@pytest.mark.parametrize("decoy_at", [0, 65536], ids=["at its start", "inside"])
def test_other_memory_stays_even_if_it_looks_like_mallocs(swap, job, decoy_at):
    start = job(f"""
        own = mmap.mmap(-1, 8 * MiB, mmap.MAP_PRIVATE)
        own.write(b"x" * 8 * MiB)
        own[{decoy_at} : {decoy_at} + 16] = bytes(8) + (4 * MiB + 2).to_bytes(8, sys.byteorder)
        kept = data(33 * MiB)
        address(own)
    """)
    outcome = move(swap, job)
    assert job.swapped(start, 8 * MiB) == 0
    assert job("own.madvise(mmap.MADV_DONTNEED); own[:].count(0)") == 8 * MiB
    assert outcome.moved > 32 * MiB


@pytest.mark.parametrize("allocator", ["jemalloc", "mimalloc", "tcmalloc"])
def test_another_mallocs_memory_stays(swap, start, allocator):
    if (env := preloading(allocator)) is None:
        pytest.skip(f"it needs {allocator}")
    job = Job(start, env=env)
    address = job("kept = data(20 * MiB); address(kept)")
    outcome = move(swap, job, 10 * MiB)
    assert outcome.reason == Reason.TOO_LITTLE_MOVABLE
    assert job.swapped(address, 20 * MiB) == 0


@pytest.mark.parametrize(
    "call", ["mlock(page, MiB)", f"madvise(page, MiB, {mmap.MADV_DONTFORK})", "mprotect(page, MiB, 1)"]
)
def test_pages_with_a_property_stay_and_those_around_them_move(swap, job, call):
    page, result = job(f"""
        kept = data(20 * MiB)
        page = ctypes.c_void_p(address(kept) + 8 * MiB & -MiB)
        page.value, libc.{call}
    """)
    assert result == 0
    assert move(swap, job).moved > 18 * MiB
    assert job.swapped(page, MiB) == 0


def test_nothing_moves_where_a_direct_read_may_be_under_way(swap, job):
    io_setup = {"x86_64": 206, "aarch64": 0}[os.uname().machine]
    if job(f"kept = data(8 * MiB); libc.syscall({io_setup}, 8, ctypes.byref(ctypes.c_long()))"):
        pytest.skip("it needs the kernel's asynchronous I/O")
    outcome = move(swap, job)
    assert (outcome.written, outcome.reason) == (0, Reason.TOO_LITTLE_MOVABLE)
    assert "asynchronous I/O" in outcome.detail


def test_forks_share_one_copy_and_stay_apart(swap, job):
    children = job("""
        kept, (wait, go), (done, say_done), children = data(48 * MiB), os.pipe(), os.pipe(), []
        def marked(mark):
            expected = data(48 * MiB)
            expected[mark * MiB :: 8 * MiB] = bytes([mark]) * 6
            return expected
        for mark in (1, 2, 3):
            if (child := os.fork()) == 0:
                kept[mark * MiB :: 8 * MiB] = bytes([mark]) * 6
                os.write(say_done, b".")
                os.read(wait, 1)
                os._exit(kept != marked(mark))
            os.read(done, 1)
            children.append(child)
        children
    """)
    outcome = move(swap, job)
    assert outcome.moved > 47 * MiB
    assert outcome.disk_bytes < 72 * MiB
    assert sum(map(share, [job.pid, *children])) < 12 * MiB
    assert job("is_right(kept)")
    assert (
        job("kept.reverse(); os.write(go, b'...'); [os.waitpid(child, 0)[1] for child in children]")
        == [0] * 3
    )


def test_the_disk_space_stays_within_the_size(swap_folder, job, bystander):
    job("kept = data(80 * MiB)")
    with started_swap(swap_folder, 40 * MiB) as swap:
        outcome = move(swap, job)
        assert outcome.reason == Reason.SWAP_FULL
        assert 40 * MiB - CELL <= outcome.disk_bytes <= 40 * MiB
        assert job("is_right(kept)")
        job("del kept; more = data(20 * MiB)")
        assert anyio.run(swap.refresh) < 8 * MiB
        assert move(swap, job, 16 * MiB).reason is None


def test_files_that_are_mostly_freed_make_room(swap_folder, start, bystander):
    job = Job(start, env={"MALLOC_MMAP_THRESHOLD_": "131072"})
    with started_swap(swap_folder, 96 * MiB) as swap:
        for _ in range(3):
            job("kept = globals().get('kept', []) + (batch := [data(MiB // 4) for _ in range(200)])[::20]")
            assert move(swap, job, 45 * MiB).reason is None
            job("del batch")
    assert job("len(kept), all(map(is_right, kept))") == (30, True)


def test_forks_that_have_drifted_apart_move_whole(swap, job):
    child = job("""
        kept, (wait, go), (done, say_done) = data(32 * MiB), os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            kept[::8192] = bytes(4096)
            expected = zlib.crc32(kept)
            os.write(say_done, b".")
            os.read(wait, 1)
            os._exit(zlib.crc32(kept) != expected)
        os.read(done, 1)
        child
    """)
    move(swap, job)
    assert share(job.pid) + share(child) < 8 * MiB
    assert job("os.write(go, b'.'); os.waitpid(child, 0)[1], is_right(kept)") == (0, True)


def test_the_files_are_private_and_only_the_job_holds_them(swap, swap_folder, job):
    job("kept = data(20 * MiB)")
    outcome = move(swap, job)
    assert not list(swap_folder.iterdir())
    for pid in (swap.pid, job.pid):
        assert not [
            each for each in Path(f"/proc/{pid}/fd").iterdir() if "devwatch-swap" in str(each.readlink())
        ]
    if os.geteuid() == 0:  # nobody else may follow these links
        links = [
            link
            for link in Path(f"/proc/{job.pid}/map_files").iterdir()
            if "devwatch-swap" in str(link.readlink())
        ]
        files = {link.stat().st_ino: link.stat() for link in links}.values()
        assert {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files} == {(0o600, 0)}
        assert sum(file.st_blocks * 512 for file in files) <= outcome.disk_bytes + MiB


RANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=6)


@given(RANGES, RANGES)
def test_ranges_subtract_as_sets_do(ranges, holes):
    def points(ranges):
        return {point for start, end in ranges for point in range(start, end)}

    assert points(without(ranges, holes)) == points(ranges) - points(holes)
