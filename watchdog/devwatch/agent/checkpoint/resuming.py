"""Choosing the checkpoint that a training goes on from, for a script's call or for a framework."""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from devwatch.agent import frameworks
from devwatch.agent.checkpoint import files, folders, owners, script
from devwatch.agent.checkpoint.contents import FORMAT
from devwatch.agent.checkpoint.loading import Loaded, warn
from devwatch.agent.checkpoint.ranks import Group, current_world
from devwatch.agent.checkpoint.state import TrainingState
from devwatch.agent.loaders import passes
from devwatch.agent.stack import discards_result
from devwatch.errors import UserError, describe

_UNUSED_STEP = (
    "the script does not use the step that resume() returned, so its loop starts from the beginning"
)


class _Offer(NamedTuple):
    """The greatest is the best."""

    is_whole: bool
    is_own: bool
    step: int
    quality: int
    file: str
    exact_step: int  # of an exact save that came just before it, or 0


def resume(*objects: Any) -> int:
    """Loads this training's checkpoint into `objects` and returns its step, or 0 if there is none.

    Pass models, optimizers, schedulers, scalers, and anything else with `state_dict` and `load_state_dict`.
    They are part of every later checkpoint. A DataLoader's next pass begins at the batch that was due.
    Call it once, on every rank, just before the training loop.
    """
    loaders = [given for given in objects if passes.is_loader(given) and not hasattr(given, "state_dict")]
    named = checked([given for given in objects if not any(given is loader for loader in loaders)], "resume")
    if (loaded := load(named, passed=named)) is None:
        return 0
    kinds = set(map(passes.kind_of, loaders))
    if loaders and loaded.place is None:
        raise UserError(f"{loaded.file} holds no place in the data; leave the DataLoader out of resume()")
    records = [p for p in (loaded.place or {}).get("passes", ()) if p["is_open"] and p["kind"] in kinds]
    if loaders:
        loaded.seek(records)
    if not records:
        loaded.finish_seeking()
    notes = []
    with contextlib.suppress(Exception):  # another Python's bytecode may differ
        if not TrainingState.of(named).extras and discards_result(sys._getframe(1)):
            notes.append(_UNUSED_STEP)
    loaded.announce(notes)
    return loaded.step


def resume_path() -> str | None:
    """What to give Trainer's `resume_from_checkpoint` or Lightning's `ckpt_path`; None to start afresh."""
    if current_world() is None and os.environ.get("LOCAL_RANK", "0") != "0":
        return None  # it cannot ask rank 0 yet. The framework's adapter does, and hands it the path
    owners.begin_at_resume([])
    if loaded := _choose_for_framework(Group()):
        loaded.announce([], path=loaded.framework_path)
        return str(loaded.framework_path.resolve())
    if folders.was_told_to_resume() and not any(map(_framework_save, folders.given_files())):
        raise UserError("--resume names no checkpoint that Trainer or Lightning made; try devwatch.resume()")
    return None


def for_framework(settings: object, given_step: Callable[[], int]) -> Loaded | None:
    """The checkpoint that a framework should go on from, unless the script has given it a later one."""
    if not folders.is_resumable_run() or (script.resumed and not owners.has_stepped()):
        return None  # the script has called `resume` itself
    is_announced = not owners.begin_at_resume([], settings) and owners.has_resumed()
    if (loaded := _choose_for_framework(_resuming_group())) is None or loaded.step < given_step():
        return None
    if not is_announced:
        loaded.announce([], path=loaded.framework_path)
    return loaded


def checked(objects: Iterable[Any], caller: str) -> list[Any]:
    usable = [_Values(given) if type(given) is dict else given for given in objects if given is not None]
    for given in usable:
        if not (hasattr(given, "state_dict") and hasattr(given, "load_state_dict")):
            raise TypeError(
                f"{caller}() needs state_dict and load_state_dict, which a {type(given).__name__} lacks"
            )
    return usable


def load(objects: list[Any], *, passed: list[Any]) -> Loaded | None:
    """Begins a training of `objects`, of which the script named those in `passed`."""
    if not owners.begin_at_resume(TrainingState.of(objects).optimizers):
        objects = list({id(found): found for found in (*script.named_objects(), *objects)}.values())
    script.resumed[:] = map(_reference, objects)
    group, wanted = _resuming_group(), TrainingState.of(objects)
    if (offer := _choose(group, lambda _file: True, needs_weights=True)) is None:
        return None
    loaded = Loaded(Path(offer.file), group, wanted)
    if not loaded.is_named and not TrainingState.of(passed).optimizers:
        loaded.require_distinct_optimizers()
    loaded.load()
    return loaded


class _Values:
    """A script's dict of plain values. It has no weak references, so the list of named objects keeps it."""

    __slots__ = ("_values",)

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def state_dict(self) -> dict[Any, Any]:
        return self._values

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self._values.update(state)


def _resuming_group() -> Group:
    world = current_world()
    return world.next_group("resume") if world and folders.is_resumable_run() else Group()


def _framework_save(file: Path) -> Path | None:
    return next(filter(Path.exists, map(file.with_name, frameworks.FILE_NAMES)), None)


def _choose_for_framework(group: Group) -> Loaded | None:
    offer = _choose(group, _framework_save, needs_weights=False)
    return Loaded(Path(offer.file), group, TrainingState()) if offer else None


def _reference(given: Any) -> Callable[[], Any]:
    return weakref.ref(given) if hasattr(given, "__weakref__") else lambda: given


def _choose(group: Group, is_usable: Callable[[Path], object], *, needs_weights: bool) -> _Offer | None:
    owner = group.all_gather(owners.current)[0]
    assert owner
    owners.agree(owner, resumed=False)
    # Ranks may be on other nodes than last time, so each offers what its own run folder has.
    gathered = group.all_gather(lambda: _offers(is_usable, needs_weights=needs_weights))
    offers = [_Offer(*offer) for of_rank in gathered for offer in of_rank]
    if not offers:
        return None
    owners.agree(owner, resumed=True)
    best = max(offers)
    exact = [offer for offer in offers if (offer.step, offer.quality) == (best.exact_step, folders.EXACT)]
    best = max((offer for offer in exact if offer.is_own == best.is_own), default=best)
    for offer in sorted(offers, key=lambda offer: offer.step):
        if offer.is_own and (folder := Path(offer.file).parent).parent == folders.home():
            folders.lineage[folder] = offer.quality
    if torn := [offer.step for offer in offers if not offer.is_whole and offer.step > best.step]:
        warn(f"passed over step {max(torn)}, whose weights are not those of a whole step")
    return best


def _offers(is_usable: Callable[[Path], object], *, needs_weights: bool) -> list[_Offer]:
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
            warn(problems[-1])
            continue
        if version > FORMAT:
            raise UserError(
                f"{file} has format {version}, and this devwatch reads up to {FORMAT}; upgrade it"
            )
        if saved.get("weights_only"):
            objections["it holds only weights, since its optimizer no longer existed"] = file
        elif saved.get("framework_only") and needs_weights:
            objections["the job ended after the framework's save, and before devwatch's own"] = file
        elif objection := owners.objection(saved.get("owner"), file, given=file in given):
            objections.setdefault(objection, file)
        else:
            is_whole, exact_step = quality > folders.TORN, saved.get("exact_step") or 0
            offers.append(_Offer(is_whole, file not in given, step, quality, str(file), exact_step))
    if not offers:
        if problems:
            raise UserError(problems[0])
        for objection, file in list(objections.items())[:4]:
            warn(f"not resuming from {file}: {objection}")
    return offers
