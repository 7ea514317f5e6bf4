"""What the agent asks of a framework that runs the training loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devwatch.agent.checkpoint.ranks import Group

if TYPE_CHECKING:
    from devwatch.agent.checkpoint.loading import Loaded

# Given the training's settings and the step of the script's own checkpoint, it finds the one to go on from.
FindCheckpoint = Callable[[object, Callable[[], int]], "Loaded | None"]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Framework:
    name: str
    entry_points: tuple[tuple[str, str], ...]  # the modules and methods that are on the stack when it steps
    evaluation_points: tuple[tuple[str, str], ...] = ()  # likewise, when it evaluates
    file_name: str | None = None  # of its own save, in a checkpoint's folder
    hides_state = False  # it keeps the real weights to itself, and calls the optimizer several times a step

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @classmethod
    def install(cls, find_checkpoint: FindCheckpoint) -> None:
        """Has an unchanged script's training go on from its checkpoint."""

    @staticmethod
    def wrap_batch_size_finder(wrap: Wrap) -> None:
        """Has each search for the largest batch that fits run through `wrap(search)`, if it has such a search."""

    def step(self) -> int:
        """Its own count, which goes on from where it resumed."""
        raise NotImplementedError

    def save(self, folder: Path, group: Group) -> Path:
        """Called on every rank of the group."""
        raise NotImplementedError

    def call_after_batch(self, callback: Callable[[], None]) -> bool:
        """Arranges one call at the framework's own step boundary. False if the next forward pass serves."""
        return False


def numbers_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What tells one training from another. Text is left out, since a path often holds the time."""
    return {str(name): value for name, value in settings.items() if type(value) in (int, float)}
