"""Which process a peer may register as a job: itself or, for `exec`, its own child with the same user."""

import contextlib
import re

import psutil

from devwatch.ipc.peers import Peer
from devwatch.sources.kernel_files import read_optional

_MAX_CHILDREN = 64
_INNERMOST_PID = re.compile(rb"\nNSpid:[\t\d]*\t(\d+)\n")


def job_process_of(peer: Peer) -> psutil.Process | None:
    if not peer.pid:  # it is outside our PID namespace
        return None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(_job_pid(peer) if peer.hello.role == "exec" else peer.pid)
        if peer.pid in (process.pid, process.ppid()) and peer.uid in (0, process.uids().effective):
            return process
    return None


def _job_pid(peer: Peer) -> int:
    """The job's PID in our namespace. An `exec` in a container sends the PID that the job has in there."""
    children = read_optional(f"/proc/{peer.pid}/task/{peer.pid}/children").split()[:_MAX_CHILDREN]
    for child in map(int, children):
        inner = _INNERMOST_PID.search(read_optional(f"/proc/{child}/status"))
        if inner and int(inner[1]) == peer.hello.job_pid:
            return child
    return peer.hello.job_pid
