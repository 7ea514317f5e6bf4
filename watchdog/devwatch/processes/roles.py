"""Which of a job's processes train, and which only load data for them."""

import signal

import psutil

from devwatch.processes.job import LiveJob
from devwatch.processes.process import handles, is_bare_fork, is_shell, short_name, survives

_LAUNCHERS = frozenset({"torchrun", "pt_elastic"})
_LOADER_WORKER = "pt_data_worker"  # the name that torch gives them


def ranks(job: LiveJob) -> list[psutil.Process]:
    """Those seen to take optimizer steps, else a launcher's children, else the program behind any shell."""
    tree = job.tree
    stepping = [tree.members[peer.pid] for peer in job.agents if peer.steps and peer.pid in tree.members]
    launchers = [member for member in tree.members.values() if short_name(member) in _LAUNCHERS]
    launched = [child for launcher in launchers for child in tree.children(launcher)]
    if stepping or launched:
        return list(dict.fromkeys([*stepping, *launched]))
    program = tree.root
    while is_shell(program) and (child := _heaviest_child(job, program)):
        program = child
    return [program]


def loader_workers(job: LiveJob) -> list[psutil.Process]:
    """torch's, and any fork that runs its parent's program. Another program may be the trainer, or its saving."""
    trainers = {job.tree.root, *ranks(job)}
    return [
        member
        for member in job.tree.members.values()
        if member not in trainers
        and (short_name(member) == _LOADER_WORKER or is_bare_fork(member))
        and not is_shell(member)
    ]


def savers(job: LiveJob) -> list[psutil.Process]:
    """Those that may have work to save after a SIGTERM, whoever passes it to them."""
    workers = set(loader_workers(job))
    handling = (member for member in job.tree.members.values() if handles(member, signal.SIGTERM))
    return list(dict.fromkeys([*ranks(job), *(member for member in handling if member not in workers)]))


def to_terminate(job: LiveJob) -> list[psutil.Process]:
    """Who must get SIGTERM for every saver to get it once.

    A process with a handler is a trainer, or a launcher that passes the signal on. A shell, or a process
    with no handler, would leave its children running. A loader worker that gets the signal from anyone but
    its parent makes the trainer raise in the middle of its save, and `tee` must outlive what feeds it.
    """
    tree, saving = job.tree, set(savers(job))

    def reaching(process: psutil.Process) -> list[psutil.Process]:
        if not saving.intersection([process, *tree.descendants([process])]):
            return []
        passes_on = not is_shell(process) and survives(process, signal.SIGTERM) is not False
        heirs = [] if passes_on else tree.children(process)
        return [process, *(target for heir in heirs for target in reaching(heir))]

    orphans = set(tree.members.values()) - {tree.root, *tree.descendants(tree.members.values())}
    return list(
        dict.fromkeys([tree.root, *(target for top in (tree.root, *orphans) for target in reaching(top))])
    )


def _heaviest_child(job: LiveJob, parent: psutil.Process) -> psutil.Process | None:
    def weight(child: psutil.Process) -> int:
        return sum(job.memory.by_process.get(p.pid, 0) for p in (child, *job.tree.descendants([child])))

    return max(job.tree.children(parent), key=weight, default=None)
