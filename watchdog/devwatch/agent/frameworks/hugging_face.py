"""Hugging Face's Trainer resumes only from its own format, so it saves too."""

from __future__ import annotations

import contextlib
import functools
import shutil
import sys
from pathlib import Path
from typing import Any

from devwatch.agent import devices
from devwatch.agent.checkpoint import files, folders
from devwatch.agent.checkpoint.ranks import SILENT_WORK_SECONDS, Group
from devwatch.agent.frameworks.base import Framework, Wrap
from devwatch.agent.import_watch import when_imported

_FINDER_MODULE = "accelerate.utils.memory"


class HuggingFace(Framework):
    name = "Trainer"
    file_name: str = "trainer"
    entry_points = (("transformers.trainer", "train"),)
    evaluation_points = (("transformers.trainer", "evaluation_loop"),)
    _MARK = ".saved-by-devwatch"

    @staticmethod
    def wrap_batch_size_finder(wrap: Wrap) -> None:
        """Accelerate's, which Trainer's `auto_find_batch_size` uses too."""

        def replace() -> None:
            module: Any = sys.modules[_FINDER_MODULE]
            original = module.find_executable_batch_size

            @functools.wraps(original)
            def find(function: Any = None, *arguments: Any, **options: Any) -> Any:
                search = original(function, *arguments, **options)
                return search if function is None else wrap(search)  # with no function, it comes here again

            module.find_executable_batch_size = find

        when_imported(_FINDER_MODULE, replace)

    def step(self) -> int:
        return int(self.trainer.state.global_step)

    def save(self, folder: Path, group: Group) -> Path:
        """It goes where `resume_from_checkpoint=True` looks, but only once it is whole."""
        output = Path(self.trainer._get_output_dir(trial=None)).absolute()
        draft, target = output / ".devwatch-draft", output / f"checkpoint-{self.step()}"
        if group.all_gather(target.exists)[0]:  # it may be an earlier run's, with other weights
            draft, target = folder / draft.name, folder / self.file_name
        try:
            group.all_gather(lambda: self._write(draft), SILENT_WORK_SECONDS)
            group.all_gather(lambda: self._publish(draft, target) if group.rank == 0 else None)
        finally:
            if group.rank == 0:
                shutil.rmtree(draft, ignore_errors=True)
        if group.rank == 0 and target.parent != folder:
            (folder / self.file_name).symlink_to(target)
        return target

    def _write(self, draft: Path) -> None:
        trainer = self.trainer
        # In a folder of its own, the save can neither rotate the user's checkpoints away nor be uploaded.
        overrides = {"_get_output_dir": lambda **_: str(draft), "_push_from_checkpoint": lambda *_: None}
        vars(trainer).update(overrides)
        try:
            with _saving_lightly(draft):
                trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            for name in overrides:
                delattr(trainer, name)

    def _publish(self, draft: Path, target: Path) -> None:
        """Of what devwatch saved here before, it removes what this run's checkpoints no longer link to."""
        written = draft / f"checkpoint-{self.step()}"
        (written / self._MARK).write_text(str(folders.home()))
        files.rename_durably(written, target)
        linked = {link.resolve().name for link in folders.home().glob(f"step-*/{self.file_name}")}
        kept = {*linked, target.name, Path(self.trainer.state.best_model_checkpoint or "").name}
        for mark in target.parent.glob(f"checkpoint-*/{self._MARK}"):
            if mark.parent.name not in kept and mark.read_text() == str(folders.home()):
                shutil.rmtree(mark.parent, ignore_errors=True)


def _saving_lightly(draft: Path) -> contextlib.AbstractContextManager[None]:
    if not devices.initialised():
        return contextlib.nullcontext()
    from devwatch.agent.checkpoint import staging

    return staging.saving_lightly(draft)
