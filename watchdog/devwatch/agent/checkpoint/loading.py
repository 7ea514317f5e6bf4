"""Loading a chosen checkpoint into the script's objects, and taking up the training at its next batch."""

from __future__ import annotations

import contextlib
import copy
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from devwatch.agent import frameworks, runtime, tracking
from devwatch.agent.checkpoint import files, folders, owners, place, randomness
from devwatch.agent.checkpoint.contents import bare_key, is_storable
from devwatch.agent.checkpoint.ranks import Group
from devwatch.agent.checkpoint.samples import input_digest
from devwatch.agent.checkpoint.state import TrainingState, parameters_of
from devwatch.agent.hooks import ForwardWatch, starts_training_pass
from devwatch.agent.loaders.passes import tracker
from devwatch.agent.loaders.seeking import Record, Seek
from devwatch.agent.steps import steps
from devwatch.errors import UserError

State = dict[str, Any]

_OTHER_INPUTS = (
    "the first batch after resuming is not the one that came next when the checkpoint was saved, so the results "
    "will differ from an unbroken run's; either the script has lost its place in the data, which resumable() "
    "keeps, or DataLoader workers draw random numbers"
)
_NOT_FOUND = "the script never came to the DataLoader that it was reading when it was saved; has it changed?"
_SMALL = ("rng", "rng_at_fetch", "rng_at_forward", "inputs", "training_mode")


class Loaded:
    """A checkpoint that this training goes on from. It keeps the file mapped only while it loads."""

    def __init__(self, file: Path, group: Group, wanted: TrainingState) -> None:
        if group.size > 1 and not all(group.all_gather(file.exists)):
            raise UserError(f"not every node can read {file}; all nodes need one shared --output-dir")
        self.file, self._group, self._wanted = file, group, wanted
        self._announces = group.is_first_on_node()  # each node's `exec` judges its own progress
        self._has_own = group.rank == 0 or folders.rank_file(file.parent, group.rank).is_file()
        saved = self._read()
        self.step, self.is_named = int(saved["step"]), bool(saved.get("named", True))
        self.place: place.Place | None = copy.deepcopy(saved.get("place"))
        self._missing = list(saved["missing"])
        self._first_step = {key: copy.deepcopy(saved.get(key)) for key in _SMALL}
        self._settings: list[list[State]] = []
        self._seek: Seek | None = None
        self._steps_at_load = steps.taken

    @property
    def optimizers(self) -> list[Any]:
        return self._wanted.optimizers

    @property
    def framework_path(self) -> Path:
        return next(filter(Path.exists, map(self.file.with_name, frameworks.FILE_NAMES)))

    def require_distinct_optimizers(self) -> None:
        """Where no earlier call fixed their order."""
        saved = self._read()
        states = list(zip(saved["optimizers"], saved.get("loose_parameters", ()), strict=False))
        if any(
            sum(_optimizer_fits(optimizer, state) for state in states) > 1 for optimizer in self.optimizers
        ):
            raise UserError(
                f"the optimizers in {self.file} cannot be told apart; "
                "pass the models and optimizers, in the order in which they step"
            )

    def load(self, *, weights: bool = True) -> None:
        saved, wanted, file = self._read(), self._wanted, self.file
        if saved["layout"] == "per_rank" and saved["world_size"] != self._group.size:
            raise UserError(
                f"{file} has a state for each of {saved['world_size']} ranks, and this job has {self._group.size}"
            )
        # Everything is matched before anything is loaded.
        small = [
            p for kind in ("schedulers", "scalers", "extras") for p in _in_order(wanted, saved, kind, file)
        ]
        if not weights:  # a scheduler may have stepped
            for optimizer, settings in zip(self.optimizers, self._settings, strict=True):
                for group, values in zip(optimizer.param_groups, settings, strict=False):
                    group.update(values)
        elif saved["layout"] == "sharded":
            from devwatch.agent.checkpoint import shards

            shards.load(wanted, file.parent)
        else:
            _load_weights(wanted, saved, file)
        for target, state in small:
            if state is not None:
                target.load_state_dict(copy.deepcopy(state))  # nothing may go on pointing into the file
        self._settings = [list(map(_settings_of, optimizer.param_groups)) for optimizer in self.optimizers]
        steps.continue_from(self.step)

    def announce(self, notes: list[str], path: Path | None = None) -> None:
        missing = [*self._missing, *notes]
        if self._announces:
            facts = {"step": self.step, "exact": not missing, "missing": "; ".join(missing)}
            level: Any = "warning" if missing else "info"
            runtime.emit("checkpoint_resumed", level, path=str(path or self.file), **facts)

    def seek(self, records: Iterable[Record], *, numbered: bool = True) -> Seek:
        """What the script does on its way to the batch that was due is undone when it gets there."""
        self._seek = place.seek = Seek(records, (self.place or {}).get("persistent", ()), self._arrive)
        if numbered:
            self._seek.keep_numbering()
        return self._seek

    def finish_seeking(self) -> None:
        if self._seek is None:
            self._take_up()
        elif self._seek.is_lost:
            self._seek.abandon()
            warn(_NOT_FOUND)
        else:
            self._seek.arrive()

    def _arrive(self) -> None:
        if self._wanted.optimizers or self._wanted.models:  # else a framework does the loading
            self.load(weights=steps.taken != self._steps_at_load)
        self._take_up()

    def _take_up(self) -> None:
        tracker.finished = (self.place or {}).get("finished_passes", 0)
        if self._has_own:  # or all ranks would draw the same numbers
            _FirstStep(self._first_step, self.optimizers or _all_optimizers())

    def _read(self) -> State:
        saved: State = files.read(self.file)
        if self._group.rank and self._has_own:
            return saved | dict(files.read(folders.rank_file(self.file.parent, self._group.rank)))
        return saved


def warn(detail: str) -> None:
    runtime.emit("checkpoint_warning", "warning", detail=detail)


def _settings_of(group: State) -> State:
    return {name: value for name, value in group.items() if isinstance(value, float | tuple)}


def _load_weights(wanted: TrainingState, saved: State, file: Path) -> None:
    models = _take_fitting(wanted.models, saved["models"], _model_fits, file)
    unused = list(zip(saved["optimizers"], saved["loose_parameters"], strict=True))
    optimizers = _take_fitting(wanted.optimizers, unused, _optimizer_fits, file)
    for optimizer in [] if saved.get("named", True) else wanted.optimizers:
        alike = sum(_optimizer_fits(optimizer, state) for state in unused)
        if alike > sum(_optimizer_fits(optimizer, state) for _, state in optimizers):
            raise UserError(
                f"{file} holds {alike} optimizers like this one; pass them all to resume(), in order"
            )
    for model, state in models:
        current = model.state_dict()
        renamed = OrderedDict((key, state.get(bare_key(model, key), value)) for key, value in current.items())
        renamed._metadata = getattr(current, "_metadata", None)  # type: ignore[attr-defined]
        model.load_state_dict(renamed)
    for optimizer, (state, loose) in optimizers:
        for index, value in loose.items():
            parameters_of(optimizer)[index].detach().copy_(value)
        if state is not None:
            optimizer.load_state_dict(state)
            for parameter, moments in list(optimizer.state.items()):
                optimizer.state[parameter] = copy.deepcopy(moments)  # it adopted tensors that map the file


def _take_fitting(targets: list[Any], states: list[Any], fits: Callable[[Any, Any], bool], file: Path) -> Any:
    """Pairs each target with the first unused state of its shape."""
    unused, pairs = list(states), []
    for target in targets:
        place = next((place for place, state in enumerate(unused) if fits(target, state)), None)
        if place is None:
            raise UserError(f"nothing in {file} fits this {type(target).__name__}; has the script changed?")
        pairs.append((target, unused.pop(place)))
    return pairs


def _model_fits(model: Any, saved: State) -> bool:
    current = {bare_key(model, key): value for key, value in model.state_dict().items()}
    shapes = {key: value.shape for key, value in current.items() if is_storable(value)}
    return saved.keys() <= current.keys() and all(
        key in saved and saved[key].shape == shapes[key] for key in shapes
    )


def _optimizer_fits(optimizer: Any, saved: tuple[State | None, State]) -> bool:
    state, parameters = saved[0], parameters_of(optimizer)
    if state is None:  # `missing` says why
        return True
    if [len(g["params"]) for g in state["param_groups"]] != [
        len(g["params"]) for g in optimizer.param_groups
    ]:
        return False
    # Factored and quantised moments have shapes of their own, so only the usual ones are compared.
    return optimizer.defaults.keys() & {"betas", "momentum"} <= state["param_groups"][0].keys() and all(
        moments[name].shape == parameters[index].shape
        for index, moments in state["state"].items()
        for name in ("exp_avg", "momentum_buffer")
        if hasattr(moments.get(name), "shape")
    )


def _in_order(wanted: TrainingState, saved: State, kind: str, file: Path) -> list[tuple[Any, Any]]:
    targets = [target for target in getattr(wanted, kind) if kind != "scalers" or target.is_enabled()]
    states = [state for state in saved[kind] if kind != "scalers" or state]
    if len(targets) > len(states):
        name = type(targets[len(states)]).__name__
        raise UserError(f"{file} has no state for this {name}; leave it out of resume() to start it afresh")
    return list(zip(targets, states, strict=False))


def _all_optimizers() -> list[Any]:
    """A framework makes its own after the checkpoint is chosen."""
    return TrainingState.of(tracking.alive()).optimizers


class _FirstStep:
    """Restores the random generators, and checks that the first batch is the one that was due.

    They are restored now, around a fetch and at the forward pass, since the script may draw more while it seeks.
    """

    def __init__(self, saved: State, optimizers: list[Any]) -> None:
        randomness.restore(saved["rng"], optimizers)
        self._saved = saved
        self._optimizers = weakref.WeakSet(optimizers)
        self._start, self._thread = (steps.taken, owners.current()), threading.get_ident()
        self._watch = ForwardWatch(self._before_forward)
        self._watch.switch(on=True)
        if self._saved["rng_at_fetch"]:
            tracker.watchers[self] = self._around_fetch

    def _is_due(self) -> bool:
        if self._start != (steps.taken, owners.current()):  # this script's forward passes are not visible
            self._stop()
            return False
        return threading.get_ident() == self._thread

    def _stop(self) -> None:
        self._watch.switch(on=False)
        tracker.watchers.pop(self, None)

    def _around_fetch(self, fetched: bool) -> None:
        if self._is_due():
            randomness.restore(self._saved["rng_at_fetch"][fetched], self._optimizers)

    def _before_forward(self, module: Any, inputs: Any) -> None:
        saved = self._saved
        with contextlib.suppress(Exception):  # a fault of ours never reaches the job
            if (
                self._is_due()
                and starts_training_pass(module)
                and (module.training or not saved["training_mode"])
            ):
                self._stop()
                if saved["rng_at_forward"]:
                    randomness.restore(saved["rng_at_forward"], self._optimizers or _all_optimizers())
                if saved["inputs"] is not None and saved["inputs"] != input_digest(inputs):
                    warn(_OTHER_INPUTS)
