"""Buys time for a save by pausing the workers that would fill the pool meanwhile. Never the trainer."""

import contextlib
import signal
import subprocess
from collections.abc import Iterator, Sequence

import anyio
import psutil

from devwatch.model import Emit
from devwatch.policy.messages import Request
from devwatch.processes.program import Program
from devwatch.processes.tree import signal_all

# A trainer that does nothing for this long is waiting for a worker, which then runs in short slices.
STARVED_SECONDS, FEEDING_SECONDS, BETWEEN_FEEDS_SECONDS = 3.0, 0.02, 0.25


async def pause(program: Program, request: Request, until: anyio.CancelScope, emit: Emit) -> None:
    """Cancelling `until` resumes the workers."""
    job, in_shm = program.job, request.pressure is not None and request.pressure.kind == "shm"
    program.tree.refresh()
    if job.may_signal and not until.cancel_called and (workers := program.workers_to_pause(in_shm=in_shm)):
        with until, contextlib.suppress(OSError), _paused(workers):
            emit("workers_paused", job=job.name, pid=job.pid, workers=len(workers))
            await _feed_when_starved(program.savers(), workers)


@contextlib.contextmanager
def _paused(workers: Sequence[psutil.Process]) -> Iterator[None]:
    """A shell stands by to resume them when its input closes, which happens also if devwatch is killed."""
    thawer = ["/bin/sh", "-c", 'read -r _; kill -s CONT "$@"', "thaw", *(str(w.pid) for w in workers)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        thawer, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as standby:
        try:
            signal_all(workers, signal.SIGSTOP)
            yield
        finally:
            signal_all(workers, signal.SIGCONT)
            standby.kill()


async def _feed_when_starved(trainers: Sequence[psutil.Process], workers: Sequence[psutil.Process]) -> None:
    idle, starved_before, spent = 0.0, False, _cpu_seconds(trainers)
    while True:
        await anyio.sleep(BETWEEN_FEEDS_SECONDS)
        earlier, spent = spent, _cpu_seconds(trainers)
        busy = spent is None or earlier is None or spent - earlier > BETWEEN_FEEDS_SECONDS / 10
        idle = 0.0 if busy else idle + BETWEEN_FEEDS_SECONDS
        if idle >= (BETWEEN_FEEDS_SECONDS if starved_before else STARVED_SECONDS):
            starved_before = True
            signal_all(workers, signal.SIGCONT)
            await anyio.sleep(FEEDING_SECONDS)
            signal_all(workers, signal.SIGSTOP)


def _cpu_seconds(trainers: Sequence[psutil.Process]) -> float | None:
    """None while one waits for a disk, which is work too."""
    total = 0.0
    for trainer in trainers:
        with contextlib.suppress(psutil.Error):
            if trainer.status() == psutil.STATUS_DISK_SLEEP:
                return None
            total += sum(trainer.cpu_times()[:2])
    return total
