"""`exec`'s record: written from the start, and at the end either removed or explained."""

import shlex
import time
from pathlib import Path

from anyio.abc import TaskGroup

from devwatch.incidents.entries import VerdictEntry
from devwatch.incidents.storage import CLOSE_SECONDS, RecordFile
from devwatch.outputs.log import EventLog
from devwatch.supervisor.monitor import Monitor
from devwatch.supervisor.recording import Recorder
from devwatch.text import printable
from devwatch.threads import off_loop
from devwatch.writer import STDERR, Writer, write_all


class ExecIncident(Recorder):
    def __init__(self, tasks: TaskGroup, monitor: Monitor, log: EventLog, folder: Path | None) -> None:
        super().__init__(tasks, monitor, log, "exec")
        self.file = RecordFile(folder, self.history) if folder else None
        self._is_healthy = True

    async def conclude(self) -> None:
        file = self.file
        if self._is_healthy:
            self.file = None
            if file:
                await off_loop(file.remove)
            return
        verdict = await self.judge()
        lines = verdict.for_terminal() if verdict else []
        if verdict:
            self.note("verdict", VerdictEntry(time.monotonic(), verdict.kind, verdict.summary))
        self.file = None
        if file:
            file.rewrite()
            await off_loop(file.close)
        facts = {"verdict": verdict.kind, "summary": verdict.in_one_line()} if verdict else {}
        if file and file.problem is None:
            self._log.emit("incident_written", "warning", path=str(file.path.parent), **facts)
            lines.append(f"  {'report':<12}devwatch report {shlex.quote(str(file.path.parent))}")
        else:
            detail = file.problem if file else "there is no output folder"
            self._log.emit("incident_lost", "error", detail=detail, **facts)
            lines.append(f"  {'report':<12}the record could not be written: {detail}")
        if self._log.config.log_format == "console":
            await off_loop(lambda: self._say(lines))

    def on_trouble(self, job: str | None, pool: str | None) -> None:
        self._is_healthy = False

    def _say(self, lines: list[str]) -> None:
        """After the log's last line, and giving up on a full pipe."""
        self._log.close()
        writer = Writer[bytes](lambda text: write_all(STDERR, text), lambda _count: b"")
        writer.put("".join(f"{printable(line)}\n" for line in ["", *lines]).encode())
        writer.drain(CLOSE_SECONDS)
