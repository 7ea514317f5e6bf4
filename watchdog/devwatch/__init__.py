"""devwatch's API for training scripts. Importing it is nearly free: each name loads on first use."""

from __future__ import annotations

from importlib import import_module

TYPE_CHECKING = False  # importing typing would slow the start of every job
if TYPE_CHECKING:
    from devwatch.agent.runtime import attach, safe_point

__version__ = "0.1.0"
__all__ = ["attach", "safe_point"]

_HOMES = {
    "attach": "agent.runtime",
    "safe_point": "agent.runtime",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'devwatch' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"devwatch.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
