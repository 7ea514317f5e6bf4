"""What the script has chosen to tell us, through `resume` and `on_pressure`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

resumed: list[Callable[[], Any]] = []  # weak references to what was passed to `resume`, in order
callbacks: list[Callable[[], object]] = []


def named_objects() -> list[Any]:
    return [found for reference in resumed if (found := reference()) is not None]
