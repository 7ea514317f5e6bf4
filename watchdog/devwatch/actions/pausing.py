"""Buys time for a save by pausing the loader workers that would fill the pool meanwhile. Never the trainer."""

import contextlib
import signal
import subprocess
from collections.abc import Iterator, Sequence

import anyio
import psutil

from devwatch.actions.context import ActionContext
from devwatch.processes.job import LiveJob
from devwatch.processes.tree import signal_all

SPENDABLE_SHARE = 1 / 4  # of the room that was left at the start
SAFETY_FACTOR = 2.0
POLL_SECONDS = 0.02
# A trainer that does nothing for this long is waiting for a batch, or for a worker to exit.
STARVED_SECONDS, FEEDING_SECONDS, BETWEEN_FEEDS_SECONDS = 3.0, 0.02, 0.25


async def restrain_workers(
    context: ActionContext,
    job: LiveJob,
    workers: Sequence[psutil.Process],
    needed: float,
    fed: Sequence[psutil.Process] = (),
) -> None:
    """Runs until cancelled, which thaws the workers.

    `needed` is how long the save should take. `fed` are trainers that may still need a batch to get to theirs.
    """
    at_start = context.room()
    if at_start is None or not workers or not job.may_signal:
        return
    if context.seconds_left is None or context.seconds_left > needed * SAFETY_FACTOR:
        while (context.room() or 0) > at_start * (1 - SPENDABLE_SHARE):  # noqa: ASYNC110
            await anyio.sleep(POLL_SECONDS)
    with contextlib.suppress(OSError), _paused(workers):
        context.emit("workers_paused", job=job.name, pid=job.pid, workers=len(workers))
        await (_feed_when_starved(fed, workers) if fed else anyio.sleep_forever())


@contextlib.contextmanager
def _paused(workers: Sequence[psutil.Process]) -> Iterator[None]:
    """A shell stands by to thaw them when its input closes, which happens also if devwatch is killed."""
    thawer = [
        "/bin/sh",
        "-c",
        'read -r _; kill -s CONT "$@"',
        "thaw",
        *(str(worker.pid) for worker in workers),
    ]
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
