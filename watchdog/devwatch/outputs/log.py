"""The event log: JSON lines, or lines for people, on stderr and in a file."""

import os
import sys
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any

from devwatch.config.schema import Config
from devwatch.model import Event, Level
from devwatch.text import format_bytes, format_seconds, is_size, printable
from devwatch.writer import STDERR, Writer, write_all

# structlog loads rich, if it can, for tracebacks that devwatch never prints: 60 ms and 5 MiB.
_hide_rich = "rich" not in sys.modules
if _hide_rich:
    sys.modules["rich"] = None  # type: ignore[assignment]
from structlog.dev import ConsoleRenderer  # noqa: E402
from structlog.processors import JSONRenderer  # noqa: E402

if _hide_rich:
    del sys.modules["rich"]

FLUSH_SECONDS, CLOSE_SECONDS = 0.003, 1.0
_SYSLOG_PRIORITY = {"debug": 7, "info": 6, "warning": 4, "error": 3}


class EventLog:
    def __init__(
        self, config: Config, file_descriptor: int | None = None, unspoken: Collection[str] = ()
    ) -> None:
        """`unspoken` events are left out of the console format."""
        self.config = config
        self.listeners: list[Callable[[Event], None]] = []  # they hear every level, and must not block
        self._unspoken = unspoken
        self._to_journal = _stderr_is_journal()
        coloured = os.isatty(STDERR) and not os.environ.get("NO_COLOR")
        self._console = ConsoleRenderer(colors=coloured, pad_event_to=16, pad_level=False, sort_keys=False)
        self._json = JSONRenderer()
        self._writers = [Writer(self._write_to_stderr, _dropped)]
        if file_descriptor is not None:
            self._writers.append(
                Writer(lambda event: _write(file_descriptor, self._as_json(event)), _dropped)
            )

    def emit(self, event: str, level: Level = "info", /, **fields: Any) -> None:
        entry = Event(
            time.time(), level, event, {key: value for key, value in fields.items() if value is not None}
        )
        for listener in self.listeners:
            listener(entry)
        if _SYSLOG_PRIORITY[level] <= _SYSLOG_PRIORITY[self.config.log_level]:
            for writer in self._writers:
                writer.put(entry)

    def flush(self) -> None:
        """Gets the events out before an action, since devwatch may die with the job. It waits only a moment."""
        for writer in self._writers:
            writer.flush(FLUSH_SECONDS)

    def close(self) -> None:
        for writer in self._writers:
            writer.drain(CLOSE_SECONDS)

    def _write_to_stderr(self, event: Event) -> None:
        prefix = f"<{_SYSLOG_PRIORITY[event.level]}>" if self._to_journal else ""
        if self.config.log_format == "json":
            _write(STDERR, prefix + self._as_json(event))
        elif event.name not in self._unspoken:
            _write(STDERR, prefix + self._for_people(event))

    def _as_json(self, event: Event) -> str:
        timestamp = datetime.fromtimestamp(event.timestamp, UTC).isoformat(timespec="microseconds")
        head = {"timestamp": timestamp.replace("+00:00", "Z"), "level": event.level, "event": event.name}
        return str(self._json(None, event.level, {**head, **event.fields}))

    def _for_people(self, event: Event) -> str:
        fields = {printable(key): _humanise(key, value) for key, value in event.fields.items()}
        if not self._to_journal:  # which keeps the time, the level and our name itself
            clock = time.strftime("%H:%M:%S", time.localtime(event.timestamp))
            fields |= {"timestamp": f"devwatch {clock}", "level": event.level}
        return self._console(None, event.level, {**fields, "event": event.name})


def _humanise(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if is_size(key):
        return format_bytes(value).replace(" ", "")
    return format_seconds(value).replace(" ", "") if "seconds" in key else value


def _write(descriptor: int, line: str) -> None:
    write_all(descriptor, line.encode(errors="backslashreplace") + b"\n")


def _dropped(count: int) -> Event:
    return Event(time.time(), "warning", "events_dropped", {"count": count})


def _stderr_is_journal() -> bool:
    """The variable is inherited by programs whose stderr goes elsewhere, so it is compared with the real one."""
    try:
        stat = os.fstat(STDERR)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"
