"""Lightning resumes only from its own format, so it saves too."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devwatch.agent.checkpoint import files
from devwatch.agent.checkpoint.ranks import SILENT_WORK_SECONDS, Group
from devwatch.agent.frameworks.base import FindCheckpoint, Framework, Wrap, numbers_in
from devwatch.agent.hooks import wrap
from devwatch.agent.import_watch import when_imported
from devwatch.agent.stack import is_inside, stack

if TYPE_CHECKING:
    from devwatch.agent.checkpoint.loading import Loaded

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_SHARDING_STRATEGIES = ("FSDPStrategy", "ModelParallelStrategy")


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

    @classmethod
    def install(cls, find_checkpoint: FindCheckpoint) -> None:
        """Not at `fit` itself, where the ranks have yet to meet."""

        def restore(original: Any, connector: Any, given: Any = None, *rest: Any, **options: Any) -> None:
            trainer, model, loaded = connector.trainer, connector.trainer.lightning_module, None
            if trainer.state.fn == "fit" and not is_inside(stack(), [f"{name}.tuner" for name in _PACKAGES]):
                loaded = find_checkpoint(
                    [type(model).__name__, numbers_in(model.hparams)],
                    lambda: trainer.strategy.load_checkpoint(given).get("global_step", 0) if given else 0,
                )
            original(connector, str(loaded.framework_path) if loaded else given, *rest, **options)
            if loaded:
                _seek(loaded, connector._loaded_checkpoint, trainer.accumulate_grad_batches)

        def hook(module: str) -> None:
            wrap(sys.modules[module]._CheckpointConnector, "_restore_modules_and_callbacks", restore)

        for package in _PACKAGES:
            module = f"{package}.trainer.connectors.checkpoint_connector"
            when_imported(module, functools.partial(hook, module))

    def step(self) -> int:
        return int(self.trainer.global_step)

    def save(self, folder: Path, group: Group) -> Path:
        """`save_checkpoint` would first build the whole file in memory."""
        draft, target = folder / f".{self.file_name}", folder / self.file_name

        if type(self.trainer.strategy).__name__ in _SHARDING_STRATEGIES:
            group.all_gather(lambda: self.trainer.save_checkpoint(draft), SILENT_WORK_SECONDS)
            group.all_gather(lambda: files.rename_durably(draft, target) if group.rank == 0 else None)
            return target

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
            passed_over: int | None = None

            def on_train_batch_end(self, *_: object) -> None:
                # Resumed at an epoch's last batch, it would skip the validation. So wait for one more step.
                if self.passed_over is None and trainer.is_last_batch:
                    self.passed_over = trainer.global_step
                if self.passed_over == trainer.global_step:
                    return
                trainer.callbacks = [other for other in trainer.callbacks if other is not self]
                callback()

        trainer.callbacks = [*trainer.callbacks, Boundary()]
        return True


def _seek(loaded: Loaded, checkpoint: dict[str, Any], accumulated: int) -> None:
    """Lightning goes on counting batches from its checkpoint, but would read them from the first again."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    counts, records = progress["current"], []
    if not (progress["is_last_batch"] and counts["processed"] == counts["ready"]):
        position = counts["processed"] - counts["processed"] % accumulated
        if position < counts["ready"]:  # it crashed, and the later batches' gradients were lost
            progress["is_last_batch"] = False
            for name, count in counts.items():
                progress["total"][name] -= count - position
                counts[name] = position
        saved = [found for found in (loaded.place or {}).get("passes", ()) if found["is_open"]]
        records = [found for found in saved if found["position"]] if position else saved[-1:]
        records = [found | {"position": position} if len(records) == 1 else found for found in records]
    loaded.seek(records, numbered=False)
    if not records:
        loaded.finish_seeking()


def _is_trainer_of(package: str, trainer: Any) -> bool:
    return package in sys.modules and isinstance(trainer, sys.modules[package].Trainer)
