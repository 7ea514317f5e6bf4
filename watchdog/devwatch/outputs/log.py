"""The event log: JSON or console lines on stderr, and JSON lines in a file.

An event passes through two chains of structlog processors. The first runs in `emit`: it completes the event, tells
the listeners and applies the log level. The second renders it, on each output's writer thread.
"""

import contextlib
import os
import reprlib
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from structlog import BoundLogger, DropEvent
from structlog.dev import ConsoleRenderer
from structlog.processors import JSONRenderer, TimeStamper, add_log_level
from structlog.typing import EventDict

from devwatch.config.schema import Config
from devwatch.errors import describe
from devwatch.model import Event, Level
from devwatch.text import format_bytes, format_seconds, is_size, printable
from devwatch.writer import STDERR, Writer, write_all

FLUSH_SECONDS, CLOSE_SECONDS = 0.003, 1.0
_SYSLOG_PRIORITY = {"debug": 7, "info": 6, "warning": 4, "error": 3}
_HEADER_KEYS = ("timestamp", "level", "event")

Listener = Callable[[Event], None]
Processors = Sequence[Callable[[Any, str, Any], Any]]


class EventLog:
    def __init__(self, config: Config, file_descriptor: int | None = None, *, calm: bool = False) -> None:
        """If `calm`, the console shows no events: `exec` speaks in sentences instead."""
        self.config, self._calm = config, calm
        self.listeners: list[Listener] = []  # they get events of every level, and must not block
        self._failed_listeners: list[Listener] = []
        self._processors: Processors = [
            _drop_unknown_fields,
            add_log_level,
            TimeStamper(),
            self._tell_listeners,
            self._filter_by_level,
        ]
        as_json: Processors = [_iso_timestamp, JSONRenderer()]
        colors = os.isatty(STDERR) and not os.environ.get("NO_COLOR")
        console = ConsoleRenderer(colors=colors, pad_event_to=16, pad_level=False, sort_keys=False)
        to_journal = _stderr_is_journal()
        header = _drop_time_and_level if to_journal else _clock_time
        prefix = [_add_journal_priority] if to_journal else []
        formats: dict[str, Processors] = {
            "json": [*as_json, *prefix],
            "console": [self._drop_if_calm, _humanise, header, console, *prefix],
        }
        self._writers = [_output(STDERR, lambda: formats[self.config.log_format])]
        if file_descriptor is not None:
            self._writers.append(_output(file_descriptor, lambda: as_json))

    @property
    def is_calm(self) -> bool:
        return self._calm and self.config.log_format == "console" and self.config.log_level != "debug"

    def passes(self, level: str) -> bool:
        return _SYSLOG_PRIORITY[level] <= _SYSLOG_PRIORITY[self.config.log_level]

    def emit(self, event: str, level: Level = "info", /, **fields: Any) -> None:
        """Never blocks and never raises."""
        with contextlib.suppress(Exception):
            _log(level, fields | {"event": event}, self._processors, self._enqueue)

    def flush(self) -> None:
        """Waits briefly for pending events to be written. Call it before an action, which may end devwatch too."""
        for writer in self._writers:
            writer.flush(FLUSH_SECONDS)

    def close(self) -> None:
        for writer in self._writers:
            writer.drain(CLOSE_SECONDS)

    def _tell_listeners(self, _logger: Any, level: Any, entry: EventDict) -> EventDict:
        fields = {key: value for key, value in entry.items() if key not in _HEADER_KEYS}
        event = Event(entry["timestamp"], level, entry["event"], fields)
        for listener in self.listeners:
            try:
                listener(event)
            except Exception as error:  # noqa: BLE001 - a broken output must not end supervision
                if listener not in self._failed_listeners:
                    self._failed_listeners.append(listener)
                    detail = f"an internal listener failed on {event.name}: {describe(error)}"
                    self.emit("output_unavailable", "error", detail=detail)
        return entry

    def _filter_by_level(self, _logger: Any, level: str, entry: EventDict) -> EventDict:
        if not self.passes(level):
            raise DropEvent
        return entry

    def _drop_if_calm(self, _logger: Any, _level: str, entry: EventDict) -> EventDict:
        if self.is_calm:
            raise DropEvent
        return entry

    def _enqueue(self, /, **entry: Any) -> None:
        for writer in self._writers:
            writer.put(entry)


def _log(level: str, entry: Mapping[str, Any], processors: Processors, sink: Callable[..., None]) -> None:
    """Passes the entry through the processors to `sink`.

    The entry is the logger's context, not its keyword arguments, because a job may give a field any name.
    """
    logger = BoundLogger(SimpleNamespace(**{level: sink}), processors, dict(entry))
    getattr(logger, level)()


def _output(descriptor: int, processors: Callable[[], Processors]) -> Writer[EventDict]:
    def write_line(line: str) -> None:
        write_all(descriptor, line.encode(errors="backslashreplace") + b"\n")

    def write(entry: EventDict) -> None:
        try:
            _log(entry["level"], entry, processors(), write_line)
        except OSError:
            raise
        except Exception:  # noqa: BLE001 - a field could not be rendered
            _log(entry["level"], entry, [_fields_as_text, *processors()], write_line)

    return Writer(write, _events_dropped)


def _events_dropped(count: int) -> EventDict:
    return {"timestamp": time.time(), "level": "warning", "event": "events_dropped", "count": count}


def _drop_unknown_fields(_logger: Any, _level: str, entry: EventDict) -> EventDict:
    return {key: value for key, value in entry.items() if value is not None}


def _fields_as_text(_logger: Any, _level: str, entry: EventDict) -> EventDict:
    return {
        key: value if key in _HEADER_KEYS or isinstance(value, str) else reprlib.repr(value)
        for key, value in entry.items()
    }


def _iso_timestamp(_logger: Any, _level: str, entry: EventDict) -> EventDict:
    """Also moves the timestamp, the level and the event's name to the front."""
    timestamp = datetime.fromtimestamp(entry.pop("timestamp"), UTC)
    return {"timestamp": f"{timestamp:%Y-%m-%dT%H:%M:%S.%fZ}", "level": None, "event": None, **entry}


def _humanise(_logger: Any, _level: str, entry: EventDict) -> EventDict:
    return {printable(key): _readable(key, value) for key, value in entry.items()}


def _readable(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if is_size(key):
        return format_bytes(value).replace(" ", "")
    return format_seconds(value).replace(" ", "") if "seconds" in key else value


def _clock_time(_logger: Any, _level: str, entry: EventDict) -> EventDict:
    return {**entry, "timestamp": time.strftime("devwatch %H:%M:%S", time.localtime(entry["timestamp"]))}


def _drop_time_and_level(_logger: Any, _level: str, entry: EventDict) -> EventDict:
    """The journal records both itself."""
    del entry["timestamp"], entry["level"]
    return entry


def _add_journal_priority(_logger: Any, level: str, line: str) -> str:
    return f"<{_SYSLOG_PRIORITY[level]}>{line}"


def _stderr_is_journal() -> bool:
    """A program can inherit JOURNAL_STREAM while its stderr goes elsewhere, so compare the two."""
    try:
        stat = os.fstat(STDERR)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"
