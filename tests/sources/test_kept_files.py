import subprocess
import time

import psutil
import pytest

from devwatch.sources.kept_files import MOST_KEPT, KeptFiles
from tests.support import write


def open_under(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


@pytest.fixture
def files():
    files = KeptFiles()
    yield files
    files.close_unused()
    files.close_unused()


def test_a_kept_kernel_file_is_never_stale(files):
    before = float(files.read("/proc/uptime").split()[0])
    time.sleep(0.05)
    assert float(files.read("/proc/uptime").split()[0]) > before


def test_a_file_whose_subject_is_gone_is_looked_up_again(files, tmp_path):
    """A process stands for a cgroup, and a link for its name."""
    name = tmp_path / "name"
    for _ in range(2):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as subject:
            name.symlink_to(f"/proc/{subject.pid}/stat")
            assert int(files.read(str(name)).split()[0]) == subject.pid
        name.unlink()
    assert files.read_optional(str(name)) == b""


def test_only_files_in_use_stay_open_and_only_so_many(files, tmp_path):
    paths = [str(write(tmp_path / str(number), str(number))) for number in range(MOST_KEPT + 10)]
    assert [int(files.read(path)) for path in paths] == list(range(len(paths)))
    assert len(open_under(tmp_path)) == MOST_KEPT
    for _ in range(2):
        files.read(paths[0])
        files.close_unused()
    assert open_under(tmp_path) == paths[:1]


@pytest.mark.parametrize("size", [0, 1 << 14, 40_000])
def test_a_long_file_is_read_whole(files, tmp_path, size):
    assert len(files.read(str(write(tmp_path / "status", "x" * size)))) == size
