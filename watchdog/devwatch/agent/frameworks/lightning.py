"""Lightning resumes only from its own format, so it saves too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devwatch.agent.checkpoint import files
from devwatch.agent.checkpoint.ranks import Group
from devwatch.agent.frameworks.base import Framework, Wrap
from devwatch.agent.import_watch import when_imported

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Lightning(Framework):
    name = "Lightning"
    file_name: str = "lightning.ckpt"
    entry_points = tuple((f"{package}.trainer.trainer", "fit") for package in _PACKAGES)
    evaluation_points = tuple((f"{package}.loops.evaluation_loop", "run") for package in _PACKAGES)

    @staticmethod
    def wrap_batch_size_finder(wrap: Wrap) -> None:
        def replace(module: str) -> None:
            finder = sys.modules[module].BatchSizeFinder
            finder.scale_batch_size = wrap(finder.scale_batch_size)

        for module in (f"{package}.callbacks.batch_size_finder" for package in _PACKAGES):
            when_imported(module, functools.partial(replace, module))

    def step(self) -> int:
        return int(self.trainer.global_step)

    def save(self, folder: Path, group: Group) -> Path:
        """`save_checkpoint` would first build the whole file in memory."""
        draft, target = folder / f".{self.file_name}", folder / self.file_name

        def write() -> None:
            state = self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            if group.rank == 0:
                try:
                    files.write(state, draft, group.add_written)
                    files.rename_durably(draft, target)
                finally:
                    draft.unlink(missing_ok=True)

        group.all_gather(write)
        return target

    def call_after_batch(self, callback: Callable[[], None]) -> bool:
        """Its loop counters can be resumed from only there, where its own checkpoints are made."""
        trainer = self.trainer
        package = next(name for name in _PACKAGES if _is_trainer_of(name, trainer))

        class Boundary(sys.modules[package].Callback):  # type: ignore[misc]
            def on_train_batch_end(self, *_: object) -> None:
                trainer.callbacks = [other for other in trainer.callbacks if other is not self]
                callback()

        trainer.callbacks = [*trainer.callbacks, Boundary()]
        return True


def _is_trainer_of(package: str, trainer: Any) -> bool:
    return package in sys.modules and isinstance(trainer, sys.modules[package].Trainer)
