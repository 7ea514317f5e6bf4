"""Which of a job's processes train, and which only load data for them."""

import signal

import psutil

from devwatch.jobs import processes
from devwatch.jobs.live import LiveJob

_LAUNCHERS = frozenset({"torchrun", "pt_elastic"})


def ranks(job: LiveJob) -> list[psutil.Process]:
    """Those seen to take optimizer steps, else a launcher's children, else the program behind any shell."""
    tree = job.tree
    stepping = [tree.members[peer.pid] for peer in job.agents if peer.steps and peer.pid in tree.members]
    launchers = [member for member in tree.members.values() if processes.short_name(member) in _LAUNCHERS]
    launched = [child for launcher in launchers for child in tree.children(launcher)]
    if stepping or launched:
        return list(dict.fromkeys([*stepping, *launched]))
    program = tree.root
    while processes.is_shell(program) and (child := _heaviest_child(job, program)):
        program = child
    return [program]


def loader_workers(job: LiveJob) -> list[psutil.Process]:
    trainers = ranks(job)
    return [process for process in job.tree.descendants(trainers) if process not in trainers]


def to_terminate(job: LiveJob, process: psutil.Process) -> list[psutil.Process]:
    """Who must get SIGTERM for the trainers under `process` to get it once.

    A process with a handler is a trainer, or a launcher that passes the signal on. A shell, or a process
    with no handler, would leave its children running. A loader worker that gets the signal from anyone but
    its parent makes the trainer raise in the middle of its save, and `tee` must outlive what feeds it.
    """
    trainers = ranks(job)
    if processes.is_shell(process):
        heirs = [child for child in job.tree.children(process) if _leads_to(job, child, trainers)]
    elif process in trainers and any(peer.pid == process.pid and peer.steps for peer in job.agents):
        heirs = []
    else:
        heirs = job.tree.children(process) if processes.survives(process, signal.SIGTERM) is False else []
    return [process, *(target for heir in heirs for target in to_terminate(job, heir))]


def _leads_to(job: LiveJob, process: psutil.Process, trainers: list[psutil.Process]) -> bool:
    return any(member in trainers for member in (process, *job.tree.descendants([process])))


def _heaviest_child(job: LiveJob, parent: psutil.Process) -> psutil.Process | None:
    def weight(child: psutil.Process) -> int:
        return sum(job.memory.by_process.get(p.pid, 0) for p in (child, *job.tree.descendants([child])))

    return max(job.tree.children(parent), key=weight, default=None)
