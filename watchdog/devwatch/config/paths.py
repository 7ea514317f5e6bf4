"""Following a path as the kernel does."""

from collections.abc import Iterator
from pathlib import Path

_MOST_LINKS = 40  # as in the kernel


def way_to(path: Path) -> Iterator[Path]:
    """Every folder and link that the kernel passes through to reach the file."""
    here, ahead, links = Path("/"), list(path.parts), 0
    while ahead and links <= _MOST_LINKS:
        step = ahead.pop(0)
        place = here.parent if step == ".." else here / step
        yield place
        if not place.is_symlink():
            here = place
        elif place.is_relative_to("/proc") and place.parent.name == "fd":
            return  # /dev/stdin: the file was opened for us, and may have no name
        else:
            ahead[:0], links = place.readlink().parts, links + 1
