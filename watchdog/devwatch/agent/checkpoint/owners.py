"""Whose a checkpoint is. One run may hold many trainings: a sweep, the folds of a k-fold, parallel siblings.

A training is known by its command, directory, variables and hyperparameters, and by how many like it came
before in this try. Each holds a lock on a file in the run's folder, which shows the next whether it has ended.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from weakref import WeakSet, WeakValueDictionary

from devwatch.agent import tracking
from devwatch.agent.checkpoint import folders, script
from devwatch.agent.checkpoint.ranks import current_world
from devwatch.agent.checkpoint.state import TrainingState, parameters_of
from devwatch.agent.loaders.passes import tracker
from devwatch.agent.steps import steps
from devwatch.protocol import TRAININGS_FOLDER, TRY_VARIABLE

Owner = dict[str, Any]

REPEATABLE_SECONDS = 60.0

# What a requeue, a launcher, a new pod or a new shell changes, and that does not say what is trained.
# The index in a Slurm array often does.
_VOLATILE = re.compile(
    r"(?!SLURM_ARRAY_TASK_ID$)"
    r"(DEVWATCH|SLURMD?|SRUN|SBATCH|PBS|LSB|SGE|PMIX?|OMPI|I_MPI|HYDRA|TORCHELASTIC|MASTER|GROUP|ROLE|LOCAL|NCCL"
    r"|GLOO|SSH|XDG|DBUS|KUBERNETES|K8S|PET|POD|NODE|TERM|TMUX|SYSTEMD|KMP|_+\w*)(_.*)?"
    r"|.*_(POD|NODE)_(NAME|UID|RANK)|.*_SERVICE_PORT_\w+|.*(_IP|_HOSTNAME)"
    r"|.*(_VISIBLE_DEVICES|_PORT|_ADDR|_HOST|_PID|_TOKEN|_API_KEY|PATH)|.*_PORT_\d+_\w+"
    r"|HOST(NAME)?|(OLD)?PWD|SHLVL|TMP(DIR)?|RANK|WORLD_SIZE|DISPLAY|COLUMNS|LINES|STY|KRB5CCNAME"
    r"|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|INVOCATION_ID|JOURNAL_STREAM"
)
_IDENTITY = ("command", "directory", "variables", "hyperparameters")


def _digest(value: object) -> str:
    """Arguments and variables may hold secrets, and checkpoints are shared."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


# As they were at the start: a script may change them later, as Hydra does.
_DIRECTORY = _digest(os.path.realpath("."))
_VARIABLES = {name: _digest(value)[:6] for name, value in os.environ.items() if not _VOLATILE.fullmatch(name)}


@dataclass
class _Training:
    owner: Owner
    claim: IO[bytes] | None = None
    has_stepped: bool = False
    has_resumed: bool = False
    exact_save: tuple[int, float] | None = None  # the last one's step and time
    optimizers: WeakSet[Any] = field(default_factory=WeakSet)  # those that were alive when it began
    parameters: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)


_training: _Training | None = None
_begun = 0


def current() -> Owner | None:
    return _training.owner if _training else None


def has_stepped() -> bool:
    return bool(_training and _training.has_stepped)


def has_resumed() -> bool:
    return bool(_training and _training.has_resumed)


def note_exact_save(step: int) -> None:
    assert _training
    _training.exact_save = step, time.monotonic()


def recent_exact_step() -> int | None:
    """Of a save so recent that repeating the steps since is a fair price for the same results."""
    step, when = (_training and _training.exact_save) or (None, 0.0)
    return step if time.monotonic() - when <= REPEATABLE_SECONDS else None


def agree(owner: Owner, *, resumed: bool) -> None:
    """Every rank takes rank 0's, since any may have to save alone."""
    assert _training
    _training.owner, _training.has_resumed = owner, resumed


def begin_at_resume(optimizers: list[Any], settings: object = None) -> bool:
    """False if it only repeats the last call: nothing has been trained or made to be trained since."""
    if _training and not _training.has_stepped and all(o in _training.optimizers for o in _live_optimizers()):
        return False
    _begin(optimizers, settings)
    return True


def note_optimizer(optimizer: Any) -> None:
    """Before its first call. It begins a training if it has nothing in common with the last."""
    parameters = {id(parameter): parameter for parameter in parameters_of(optimizer)}
    if _training is None or (
        _training.has_stepped
        and not _training.optimizers
        and parameters.keys().isdisjoint(_training.parameters)
    ):
        _begin([optimizer])
    assert _training
    if not _training.has_stepped:
        _training.has_stepped = True
        _training.optimizers |= _live_optimizers()
    _training.parameters.update(parameters)


def give_up_claim() -> None:
    """The process is dying of an error, so the next with its command is a retry, not a later training."""
    if _training and _training.claim:
        Path(_training.claim.name).unlink(missing_ok=True)


def name_of(owner: Owner) -> str:
    return f"{_key(owner)}-{owner['repeat']}"


def objection(owner: Owner | None, file: Path, *, given: bool) -> str | None:
    """Why the checkpoint in `file` is not for this training. `given` allows for an edited command."""
    ours = current()
    assert ours
    if owner is None:
        return None if given else "it names no owner; give it to --resume if it is this training's"
    marks = file.resolve().parent.parent.with_name(TRAININGS_FOLDER)
    if name_of(owner) != name_of(ours):
        is_edit = (
            given and owner["position"] == ours["position"] and not any(marks.glob(f"*/{name_of(ours)}"))
        )
        if not is_edit:
            return f"it is another training's: {_difference(owner, ours)}"
        if (marks / "parallel").exists() and len(folders.given_files()) > 1:
            return "its run trained several models at once, and none with this command; give --resume one step's folder"
    elif (marks / f"ambiguous-{_key(owner)}").exists() and not (given and len(folders.given_files()) == 1):
        return "several trainings ran at once with the same command and variables; give each an argument of its own"
    if (marks / f"finished-{name_of(owner)}").exists():
        return (
            "this training had finished, and runs again from scratch; "
            "restarts make no progress unless the job gets past it, so have the script skip it"
        )
    return None


def _difference(theirs: Owner, ours: Owner) -> str:
    names = sorted({name for name, _ in theirs["variables"].items() ^ ours["variables"].items()})
    causes = {part: f"its {part}" for part in _IDENTITY} | {
        "variables": f"its variables ({', '.join(names[:8])})"
    }
    differing = [cause for part, cause in causes.items() if theirs[part] != ours[part]]
    if differing:
        return f"it differs in {' and '.join(differing)}"
    return f"it is number {theirs['repeat'] + 1} with this command, and this is number {ours['repeat'] + 1}"


def _key(owner: Owner) -> str:
    return _digest([owner[part] for part in _IDENTITY])


def _live_optimizers() -> set[Any]:
    return set(TrainingState.of(tracking.alive()).optimizers)


def _begin(optimizers: Iterable[Any], settings: object = None) -> None:
    global _training, _begun
    if _training and _training.claim:
        _training.claim.close()
    world = current_world()
    settings = settings or [
        {name: value for name, value in optimizer.defaults.items() if isinstance(value, float)}
        for optimizer in list(optimizers)[:1]
    ]
    owner = {
        "command": _digest([sys.argv, None if world else os.environ.get("RANK")]),
        "directory": _DIRECTORY,
        "variables": _VARIABLES,
        "hyperparameters": _digest(settings),
        "position": _begun,  # among all trainings of this try
        "repeat": _begun,  # among those that are alike
    }
    _training, _begun = _Training(owner, optimizers=WeakSet(_live_optimizers())), _begun + 1
    script.resumed.clear()
    folders.lineage.clear()
    steps.begin_training()
    tracker.begin_training()
    if os.environ.get("DEVWATCH_RUN_DIR") and not (world and world.rank):
        with contextlib.suppress(OSError):  # then no checkpoint can be written either
            _training.claim = _claim(owner)


def _claim(owner: Owner) -> IO[bytes]:
    marks, key = folders.home().with_name(TRAININGS_FOLDER), _key(owner)
    marks.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    marks.mkdir(exist_ok=True)
    claims = marks / f"try-{os.environ.get(TRY_VARIABLE)}-{_torchrun_restarts(marks)}"
    claims.mkdir(exist_ok=True)
    with (marks / "lock").open("ab") as turn:
        _lock(turn, fcntl.LOCK_EX)
        earlier = list(claims.iterdir())
        for claim in earlier:
            with claim.open("ab") as file:
                has_ended = _lock(file)
            (marks / (f"finished-{claim.name}" if has_ended else "parallel")).touch()
            if not has_ended and claim.name.startswith(key):
                (marks / f"ambiguous-{key}").touch()
        owner["position"], owner["repeat"] = (
            len(earlier),
            sum(claim.name.startswith(key) for claim in earlier),
        )
        own = (claims / name_of(owner)).open("ab")
        _lock(own)
        return own


def _torchrun_restarts(marks: Path) -> str:
    """Each of torchrun's own restarts is a try too, but it does not count those that another node caused.

    Such a worker has the same error file as the one that it replaces, and a session of its own.
    """
    counted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return f"{counted}-0"
    with (marks / f"workers-{_digest(error_file)}").open("a+") as file:
        print(os.getsid(0), file=file, flush=True)
        file.seek(0)
        return f"{counted}-{len(set(file)) - 1}"


def _lock(file: IO[bytes], how: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> bool:
    """Forked workers do not inherit this kind of lock. Where there are no locks, nothing seems to have ended."""
    try:
        fcntl.lockf(file, how)
    except OSError:
        return False
    return True


def _forget_training() -> None:
    global _training
    _training = None


os.register_at_fork(after_in_child=_forget_training)
