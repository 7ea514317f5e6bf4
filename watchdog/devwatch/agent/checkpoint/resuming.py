"""Loading a checkpoint into the objects that a script names."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from devwatch.agent import frameworks, runtime
from devwatch.agent.checkpoint import files, folders, owners, randomness, script
from devwatch.agent.checkpoint.contents import FORMAT, bare_key, is_storable
from devwatch.agent.checkpoint.ranks import Group, current_world
from devwatch.agent.checkpoint.samples import input_digest
from devwatch.agent.checkpoint.state import TrainingState, parameters_of
from devwatch.agent.hooks import ForwardWatch, fetch_watchers, starts_training_pass
from devwatch.agent.stack import discards_result
from devwatch.agent.steps import steps
from devwatch.errors import UserError, describe

State = dict[str, Any]

_UNUSED_STEP = (
    "the script does not use the step that resume() returned, so its loop starts from the beginning"
)
_OTHER_INPUTS = (
    "the first batch after resuming is not the one that came next when the checkpoint was saved, so the results "
    "will differ from an unbroken run's; derive the place in the data, and its order, from the step"
)


class _Offer(NamedTuple):
    """The greatest is the best."""

    is_whole: bool
    is_own: bool
    step: int
    quality: int
    file: str


def resume(*objects: Any) -> int:
    """Loads this training's checkpoint into `objects` and returns its step, or 0 if there is none.

    Pass models, optimizers, schedulers, scalers, and anything else with `state_dict` and `load_state_dict`.
    They are part of every later checkpoint. Call it once, on every rank, just before the training loop.
    """
    objects = tuple(given for given in objects if given is not None)
    for given in objects:
        if not (hasattr(given, "state_dict") and hasattr(given, "load_state_dict")):
            raise TypeError(
                f"resume() needs state_dict and load_state_dict, which a {type(given).__name__} lacks"
            )
    wanted = TrainingState.of(objects)
    if not owners.begin_at_resume(wanted.optimizers):
        earlier = [found for reference in script.resumed if (found := reference()) is not None]
        objects = tuple({id(found): found for found in (*earlier, *objects)}.values())
        wanted = TrainingState.of(objects)
    script.resumed[:] = map(_reference, objects)
    world = current_world()
    group = world.next_group("resume") if world and folders.is_resumable_run() else Group()
    if (offer := _choose(group, lambda _file: True)) is None:
        return 0
    announces = group.is_first_on_node()  # each node's `exec` judges its own progress
    file = Path(offer.file)
    saved = files.read(file) if group.size == 1 else _read_on_every_rank(file, group)
    _load(wanted, saved, file, group)
    steps.continue_from(saved["step"])
    missing = list(saved["missing"])
    with contextlib.suppress(Exception):  # another Python's bytecode may differ
        if not wanted.extras and discards_result(sys._getframe(1)):
            missing.append(_UNUSED_STEP)
    if announces:
        facts = {"step": saved["step"], "exact": not missing, "missing": "; ".join(missing)}
        runtime.emit("checkpoint_resumed", "warning" if missing else "info", path=str(file), **facts)
    return int(saved["step"])


def resume_path() -> str | None:
    """What to give Trainer's `resume_from_checkpoint` or Lightning's `ckpt_path`; None to start afresh."""

    def own_save(file: Path) -> Path | None:
        return next(filter(Path.exists, map(file.with_name, frameworks.FILE_NAMES)), None)

    owners.begin_at_resume([])
    if (offer := _choose(Group(), own_save)) and (path := own_save(Path(offer.file))):
        runtime.emit("checkpoint_resumed", path=str(path), step=offer.step)
        return str(path.resolve())
    if folders.was_told_to_resume() and not any(map(own_save, folders.given_files())):
        raise UserError("--resume names no checkpoint that Trainer or Lightning made; try devwatch.resume()")
    return None


def _reference(given: Any) -> Callable[[], Any]:
    return weakref.ref(given) if hasattr(given, "__weakref__") else lambda: given


def _choose(group: Group, is_usable: Callable[[Path], object]) -> _Offer | None:
    owner = group.all_gather(owners.current)[0]
    assert owner
    owners.agree(owner, resumed=False)
    # Ranks may be on other nodes than last time, so each offers what its own run folder has.
    offers = [_Offer(*offer) for of_rank in group.all_gather(lambda: _offers(is_usable)) for offer in of_rank]
    if not offers:
        return None
    owners.agree(owner, resumed=True)
    best = max(offers)
    for offer in sorted(offers, key=lambda offer: offer.step):
        if offer.is_own and (folder := Path(offer.file).parent).parent == folders.home():
            folders.lineage[folder] = offer.quality
    if torn := [offer.step for offer in offers if not offer.is_whole and offer.step > best.step]:
        _warn(f"passed over step {max(torn)}, whose weights are not those of a whole step")
    return best


def _offers(is_usable: Callable[[Path], object]) -> list[_Offer]:
    """This training's checkpoints. If all are damaged, starting afresh would hide that."""
    offers, problems = [], []
    objections: dict[str, Path] = {}
    given = folders.given_files()
    for file in filter(is_usable, dict.fromkeys([*folders.own_files(), *given])):
        try:
            saved = files.read(file)
            version, step, quality = int(saved["format"]), int(saved["step"]), folders.quality(saved)
        except Exception as error:  # noqa: BLE001 - a damaged file can raise anything
            problems.append(f"{file} is damaged, or is not devwatch's ({describe(error)[:200]})")
            _warn(problems[-1])
            continue
        if version > FORMAT:
            raise UserError(
                f"{file} has format {version}, and this devwatch reads up to {FORMAT}; upgrade it"
            )
        if saved.get("weights_only"):
            objections["it holds only weights, since its optimizer no longer existed"] = file
        elif objection := owners.objection(saved.get("owner"), file, given=file in given):
            objections.setdefault(objection, file)
        else:
            offers.append(_Offer(quality > folders.TORN, file not in given, step, quality, str(file)))
    if not offers:
        if problems:
            raise UserError(problems[0])
        for objection, file in list(objections.items())[:4]:
            _warn(f"not resuming from {file}: {objection}")
    return offers


def _warn(detail: str) -> None:
    runtime.emit("checkpoint_warning", "warning", detail=detail)


def _read_on_every_rank(file: Path, group: Group) -> Any:
    if not all(group.all_gather(file.exists)):
        raise UserError(f"not every node can read {file}; all nodes need one shared --output-dir")
    return files.read(file)


def _load(wanted: TrainingState, saved: State, file: Path, group: Group) -> None:
    if saved["layout"] == "per_rank" and saved["world_size"] != group.size:
        raise UserError(
            f"{file} has a state for each of {saved['world_size']} ranks, and this job has {group.size}"
        )
    own_file = folders.rank_file(file.parent, group.rank)
    has_own = group.rank == 0 or own_file.is_file()
    own = saved | files.read(own_file) if group.rank and has_own else saved
    # Everything is matched before anything is loaded.
    small = [
        pair for kind in ("schedulers", "scalers", "extras") for pair in _in_order(wanted, own, kind, file)
    ]
    if saved["layout"] == "sharded":
        from devwatch.agent.checkpoint import shards

        shards.load(wanted, file.parent)
    else:
        _load_weights(wanted, own, file)
    for target, state in small:
        if state is not None:
            target.load_state_dict(copy.deepcopy(state))  # nothing may go on pointing into the file
    if has_own:  # or all ranks would draw the same numbers
        _FirstStep(own, wanted.optimizers)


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


class _FirstStep:
    """Restores the random generators, and checks that the first batch is the one that was due.

    They are restored now, around a fetch and at the forward pass, since the script may draw more while it seeks.
    """

    def __init__(self, saved: State, optimizers: list[Any]) -> None:
        randomness.restore(saved["rng"], optimizers)
        keys = ("rng_at_fetch", "rng_at_forward", "inputs", "training_mode")
        self._saved: State = {key: copy.deepcopy(saved.get(key)) for key in keys}
        self._optimizers = weakref.WeakSet(optimizers)
        self._start, self._thread = (steps.taken, owners.current()), threading.get_ident()
        self._watch = ForwardWatch(self._before_forward)
        self._watch.switch(on=True)
        if self._saved["rng_at_fetch"]:
            fetch_watchers[self] = self._around_fetch

    def _is_due(self) -> bool:
        if self._start != (steps.taken, owners.current()):  # this script's forward passes are not visible
            self._stop()
            return False
        return threading.get_ident() == self._thread

    def _stop(self) -> None:
        self._watch.switch(on=False)
        fetch_watchers.pop(self, None)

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
                    randomness.restore(saved["rng_at_forward"], self._optimizers)
                if saved["inputs"] is not None and saved["inputs"] != input_digest(inputs):
                    _warn(_OTHER_INPUTS)
