"""Hugging Face's Trainer and Lightning resume only from their own formats, so they save too."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from devwatch.agent.checkpoint import files, folders
from devwatch.agent.checkpoint.ranks import SILENT_WORK_SECONDS, Group


class Framework:
    name: str
    file_name: str  # in a checkpoint's folder

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def step(self) -> int:
        """Its own count, which goes on from where it resumed."""
        raise NotImplementedError

    def save(self, folder: Path, group: Group) -> Path:
        """Called on every rank of the group."""
        raise NotImplementedError

    def call_after_batch(self, callback: Callable[[], None]) -> bool:
        """Arranges one call at the framework's own step boundary. False if the next forward pass serves."""
        return False


class HuggingFace(Framework):
    name, file_name = "Trainer", "trainer"
    _MARK = ".saved-by-devwatch"

    def step(self) -> int:
        return int(self.trainer.state.global_step)

    def save(self, folder: Path, group: Group) -> Path:
        """It goes where `resume_from_checkpoint=True` looks, but only once it is whole."""
        output = Path(self.trainer._get_output_dir(trial=None)).absolute()
        draft, target = output / ".devwatch-draft", output / f"checkpoint-{self.step()}"
        try:
            if not group.all_gather(target.exists)[0]:
                group.all_gather(lambda: self._write(draft), SILENT_WORK_SECONDS)
                group.all_gather(lambda: self._publish(draft, target) if group.rank == 0 else None)
        finally:
            if group.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
        if group.rank == 0:
            (folder / self.file_name).symlink_to(target)
        return target

    def _write(self, draft: Path) -> None:
        trainer = self.trainer
        # In a folder of its own, the save can neither rotate the user's checkpoints away nor be uploaded.
        overrides = {"_get_output_dir": lambda **_: str(draft), "_push_from_checkpoint": lambda *_: None}
        vars(trainer).update(overrides)
        try:
            trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            for name in overrides:
                delattr(trainer, name)

    def _publish(self, draft: Path, target: Path) -> None:
        earlier = sorted(target.parent.glob(f"checkpoint-*/{self._MARK}"), key=lambda m: m.stat().st_mtime)
        (draft / target.name / self._MARK).touch()
        files.rename_durably(draft / target.name, target)
        for mark in earlier[: 1 - folders.KEPT]:
            if mark.parent.name != Path(self.trainer.state.best_model_checkpoint or "").name:
                shutil.rmtree(mark.parent, ignore_errors=True)


class Lightning(Framework):
    name, file_name = "Lightning", "lightning.ckpt"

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
        package = next(name for name in _LIGHTNING_PACKAGES if _is_trainer_of(name, trainer))

        class Boundary(sys.modules[package].Callback):  # type: ignore[misc]
            def on_train_batch_end(self, *_: object) -> None:
                trainer.callbacks = [other for other in trainer.callbacks if other is not self]
                callback()

        trainer.callbacks = [*trainer.callbacks, Boundary()]
        return True


_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# By the module and method that run the training.
_FRAMEWORKS: dict[tuple[str, str], type[Framework]] = {
    ("transformers.trainer", "train"): HuggingFace,
    **{(f"{package}.trainer.trainer", "fit"): Lightning for package in _LIGHTNING_PACKAGES},
}
FILE_NAMES = (HuggingFace.file_name, Lightning.file_name)


def framework_in(frames: Iterable[FrameType]) -> Framework | None:
    for frame in frames:
        if kind := _FRAMEWORKS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            return kind(frame.f_locals["self"])
    return None


def _is_trainer_of(package: str, trainer: Any) -> bool:
    return package in sys.modules and isinstance(trainer, sys.modules[package].Trainer)
