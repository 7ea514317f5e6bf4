"""Resolves a path one component at a time, as the kernel does."""

from collections.abc import Iterator
from pathlib import Path

_MAX_SYMLINKS = 40  # as in the kernel


def traversed_paths(path: Path) -> Iterator[Path]:
    """Every folder and link that the kernel passes through to reach the file."""
    current, remaining, links = Path("/"), list(path.parts), 0
    while remaining and links <= _MAX_SYMLINKS:
        step = remaining.pop(0)
        candidate = current.parent if step == ".." else current / step
        yield candidate
        if not candidate.is_symlink():
            current = candidate
        elif candidate.is_relative_to("/proc") and candidate.parent.name == "fd":
            return  # a descriptor such as /dev/stdin, whose file may have no name
        else:
            remaining[:0], links = candidate.readlink().parts, links + 1
