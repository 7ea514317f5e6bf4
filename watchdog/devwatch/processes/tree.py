"""A job's processes. A process stays a member when it is orphaned or starts a session of its own."""

import contextlib
import signal
from collections.abc import Iterable

import anyio
import psutil

from devwatch.processes.process import is_alive, send_signal
from devwatch.processes.table import ProcessTable

_EXIT_POLL_SECONDS = 0.02
_MOST_FREEZE_ROUNDS = 20


class Tree:
    def __init__(self, root: psutil.Process, table: ProcessTable) -> None:
        self.root = root
        self.members = {root.pid: root}
        self._table = table

    def refresh(self) -> list[psutil.Process]:
        """Catches up with the table's last scan, and returns the new members."""
        for pid, member in list(self.members.items()):
            if pid not in self._table.parents and not member.is_running():
                del self.members[pid]
        joined: list[psutil.Process] = []
        unvisited = list(self.members.values())
        while unvisited:
            parent = unvisited.pop()
            for pid in self._table.children(parent.pid) - self.members.keys():
                if child := self._child_of(parent, pid):
                    self.members[pid] = child
                    unvisited.append(child)
                    joined.append(child)
        return joined

    async def rescan(self) -> list[psutil.Process]:
        await self._table.scan()
        return self.refresh()

    def children(self, parent: psutil.Process) -> list[psutil.Process]:
        return [self.members[pid] for pid in sorted(self._table.children(parent.pid)) if pid in self.members]

    def descendants(self, ancestors: Iterable[psutil.Process]) -> list[psutil.Process]:
        pids = {ancestor.pid for ancestor in ancestors}
        return [member for pid, member in self.members.items() if pids & set(self._table.ancestors(pid))]

    def tops(self) -> list[psutil.Process]:
        """The root, then the orphans."""
        below = set(self.descendants(self.members.values()))
        return list(
            dict.fromkeys([self.root, *(member for member in self.members.values() if member not in below)])
        )

    def subtree(self, top: psutil.Process) -> "Tree":
        tree = Tree(top, self._table)
        tree.refresh()
        return tree

    async def kill(self, timeout: float) -> bool:
        """SIGKILL to every member. True once their memory is back; False if one is stuck in the kernel."""
        with anyio.move_on_after(timeout):
            while living := [member for member in self.members.values() if is_alive(member)]:
                # Frozen first: a parent that died before the scan would leave children that nobody can trace.
                try:
                    for _ in range(_MOST_FREEZE_ROUNDS):
                        signal_all(living, signal.SIGSTOP)
                        if not (living := await self.rescan()):
                            break
                finally:
                    signal_all(self.members.values(), signal.SIGKILL)
                with anyio.move_on_after(1):
                    await wait_for_exit(self.members.values())
            return True
        return False

    def _child_of(self, parent: psutil.Process, pid: int) -> psutil.Process | None:
        """The table may be stale and either PID reused, so the kernel is asked again."""
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
            if child.ppid() == parent.pid and parent.is_running():
                return child
        self._table.reread(pid)
        return None


def signal_all(targets: Iterable[psutil.Process], number: int) -> int:
    """Returns how many it reached. Raises PermissionError only if that is none."""
    reached, refusal = 0, None
    for target in targets:
        try:
            reached += send_signal(target, number)
        except PermissionError as error:
            refusal = error
    if refusal and not reached:
        raise refusal
    return reached


async def wait_for_exit(targets: Iterable[psutil.Process]) -> None:
    for target in list(targets):
        while is_alive(target):  # noqa: ASYNC110 - macOS has no pidfd to wait on
            await anyio.sleep(_EXIT_POLL_SECONDS)
