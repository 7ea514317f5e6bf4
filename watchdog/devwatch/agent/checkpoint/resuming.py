"""Loading a checkpoint into the objects that a script names."""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devwatch.agent import runtime
from devwatch.agent.checkpoint import files, folders, frameworks, randomness, script
from devwatch.agent.checkpoint.contents import FORMAT, bare_key, is_storable
from devwatch.agent.checkpoint.ranks import Group, current_world
from devwatch.agent.checkpoint.state import TrainingState, parameters_of
from devwatch.agent.hooks import ForwardWatch, starts_training_pass
from devwatch.agent.steps import steps
from devwatch.errors import UserError, describe

State = dict[str, Any]


def resume(*objects: Any) -> int:
    """Loads the newest checkpoint into `objects` and returns its step, or 0 if there is none.

    Pass models, optimizers, schedulers, scalers, and anything else with `state_dict` and `load_state_dict`.
    They are part of every later checkpoint. Call it once, on every rank, just before the training loop.
    """
    objects = tuple(given for given in objects if given is not None)
    for given in objects:
        if not (hasattr(given, "state_dict") and hasattr(given, "load_state_dict")):
            raise TypeError(
                f"resume() needs state_dict and load_state_dict, which a {type(given).__name__} lacks"
            )
    script.resumed[:] = map(_reference, objects)
    if not folders.is_resumable_run():
        return 0
    world = current_world()
    group = world.next_group("resume") if world else Group()
    # Ranks may be on other nodes than last time, so each offers what its own run folder has.
    offers = [offer for offer in group.all_gather(_best_offer) if offer]
    if not offers:
        return 0
    file = Path(max(offers)[1])
    saved = files.read(file) if group.size == 1 else _read_on_every_rank(file, group)
    _load(TrainingState.of(objects), saved, file, group)
    folders.adopt(file)
    steps.continue_from(saved["step"])
    if group.rank == 0:
        facts = {"step": saved["step"], "exact": saved["exact"], "missing": "; ".join(saved["missing"])}
        runtime.emit("checkpoint_resumed", "info" if saved["exact"] else "warning", path=str(file), **facts)
    return int(saved["step"])


def resume_path() -> str | None:
    """What to give Trainer's `resume_from_checkpoint` or Lightning's `ckpt_path`; None to start afresh."""
    for file in folders.candidates():
        for name in frameworks.FILE_NAMES:
            if (path := file.with_name(name)).exists():
                folders.adopt(file)
                runtime.emit("checkpoint_resumed", path=str(path), step=folders.step_of(file))
                return str(path.resolve())
    if folders.was_told_to_resume():
        raise UserError("--resume names no checkpoint that Trainer or Lightning made; try devwatch.resume()")
    return None


def _reference(given: Any) -> Callable[[], Any]:
    return weakref.ref(given) if hasattr(given, "__weakref__") else lambda: given


def _best_offer() -> tuple[int, str] | None:
    """The best checkpoint that opens. If all are damaged, starting afresh would hide that."""
    problems = []
    for file in folders.candidates():
        try:
            saved = files.read(file)
            version, step = int(saved["format"]), int(saved["step"])
        except Exception as error:  # noqa: BLE001 - a damaged file can raise anything
            problems.append(f"{file} is damaged, or is not devwatch's ({describe(error)[:200]})")
            runtime.emit("checkpoint_warning", "warning", detail=problems[-1])
            continue
        if version > FORMAT:
            raise UserError(
                f"{file} has format {version}, and this devwatch reads up to {FORMAT}; upgrade it"
            )
        return step, str(file)
    if problems:
        raise UserError(problems[0])
    return None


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
        _restore_randomness(own, wanted.optimizers)


def _load_weights(wanted: TrainingState, saved: State, file: Path) -> None:
    models = _take_fitting(wanted.models, saved["models"], _model_fits, file)
    unused = list(zip(saved["optimizers"], saved["loose_parameters"], strict=True))
    optimizers = _take_fitting(wanted.optimizers, unused, _optimizer_fits, file)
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


def _restore_randomness(saved: State, optimizers: list[Any]) -> None:
    """Twice: now, for drawing the next batch, and at its forward pass, whatever was drawn in between."""
    randomness.restore(saved["rng"], optimizers)
    if saved["rng_at_forward"] is None:
        return
    at_forward, taken = copy.deepcopy(saved["rng_at_forward"]), steps.taken

    def before_forward(module: Any, _inputs: Any) -> None:
        if steps.taken > taken:  # this script's forward passes are not visible
            watch.switch(on=False)
        elif starts_training_pass(module):
            watch.switch(on=False)
            randomness.restore(at_forward, optimizers)

    watch = ForwardWatch(before_forward)
    watch.switch(on=True)
