import os
from pathlib import Path

import pytest

from devwatch.config.inotify import alarm_for
from tests.support import write

CHANGES = {
    "a write": lambda top: write(top / "release/etc/watch.toml", "new"),
    "a rename over it": lambda top: write(top / "new", "").replace(top / "release/etc/watch.toml"),
    "its removal": lambda top: (top / "release/etc/watch.toml").unlink(),
    "a chmod": lambda top: (top / "release/etc/watch.toml").chmod(0o600),
    "a link swapped on the way": lambda top: (top / "next").replace(top / "current"),
    "a folder moved on the way": lambda top: (top / "release").rename(top / "old"),
}


@pytest.fixture
def path(tmp_path):
    if not all(os.major(place.stat().st_dev) for place in (tmp_path, *tmp_path.parents)):
        pytest.skip("the temporary folder is not on a disk")
    write(tmp_path / "release/etc/watch.toml", "old")
    (tmp_path / "current").symlink_to("release")
    (tmp_path / "next").symlink_to("elsewhere")
    return tmp_path / "current/etc/watch.toml"


@pytest.mark.parametrize("change", CHANGES)
def test_the_alarm_ignores_readers_and_neighbours_and_rings_for(change, path, tmp_path):
    with alarm_for(path) as alarm:
        write(path.with_name("neighbour"), path.read_text())
        assert not alarm(0)
        CHANGES[change](tmp_path)
        assert alarm(0)


def test_there_is_no_alarm_for_a_missing_file_or_one_that_is_on_no_disk(path):
    for unwatchable in (path.with_name("missing"), Path("/proc/meminfo")):
        with alarm_for(unwatchable) as alarm:
            assert alarm is None
