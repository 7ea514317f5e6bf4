"""Every command's flags."""

import argparse
from typing import NoReturn

from devwatch import __version__
from devwatch.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="devwatch", description="A memory watchdog for machine-learning jobs.")
    parser.add_argument("--version", action="version", version=f"devwatch {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, add_flags) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in words[:1]:
            add_flags(command)
    return parser.parse_args(words or ["--help"])


def _supervising(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file, reloaded when it changes")
    parser.add_argument(
        "--dry-run", action="store_const", const=True, help="log what would be done, and do nothing"
    )
    parser.add_argument("--interval", metavar="TIME", help="the longest gap between samples")
    parser.add_argument("--log-format", metavar="console|json", help="of the events on stderr")
    parser.add_argument("--log-level", metavar="LEVEL", help="debug, info, warning or error")
    parser.add_argument("--log-file", metavar="FILE", help="also append the events here, as JSON lines")
    parser.add_argument("--output-dir", metavar="DIR", help="for checkpoints and incident records")


def _exec(parser: argparse.ArgumentParser) -> None:
    parser.usage = "devwatch exec [options] -- COMMAND..."
    _supervising(parser)
    parser.add_argument("--limit", metavar="SIZE", help="the most memory that the job may hold, such as 8GiB")
    parser.add_argument(
        "--spill", metavar="SIZE", help="the RAM that each process may overflow into when its GPU is full"
    )
    parser.add_argument(
        "--restarts", metavar="N", type=int, default=0, help="start a rescued job again, N times at most"
    )
    parser.add_argument(
        "--resume", metavar="DIR", help="an earlier run's folder, to go on from its checkpoint"
    )
    parser.add_argument(
        "--name", help="of the run's folder; the same command and name go on from it, until it has finished"
    )
    parser.add_argument("--save-on", metavar="SIGTERM", help="checkpoint before this signal reaches the job")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="show every event, as the daemon's log does"
    )
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _run(parser: argparse.ArgumentParser) -> None:
    _supervising(parser)
    parser.add_argument("--socket", metavar="PATH", help="where jobs announce themselves")


def _status(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.add_argument("--root", metavar="DIR", help="read /proc and /sys under this folder")


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--python", metavar="EXE", help="the interpreter whose torch to examine")


def _config(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    for verb, summary in (("check", "validate a file"), ("show", "print the effective config as TOML")):
        reader = verbs.add_parser(verb, help=summary)
        reader.add_argument("file", nargs="?", metavar="FILE")
        reader.add_argument("--config", metavar="FILE", help="the same as FILE")
    init = verbs.add_parser("init", help="write the defaults, commented out")
    init.add_argument(
        "file", nargs="?", default="watch.toml", metavar="FILE", help="watch.toml, or - to print"
    )


def _service(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    show = verbs.add_parser("show", help="print the unit for this installation")
    install = verbs.add_parser("install", help="write the unit, and a config if there is none")
    install.add_argument(
        "--root", metavar="DIR", default="/", help="install under this folder, as for an image"
    )
    for verb in (show, install):
        verb.add_argument("--user", action="store_true", help="a user unit, which needs no root")


def _top(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="selects the jobs to show when no daemon runs")
    parser.add_argument("--interval", metavar="TIME", help="the time between frames")
    parser.add_argument("--once", action="store_true", help="print one frame and exit")


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", metavar="DIR", help="a run's folder; by default the newest")
    parser.add_argument("--text", action="store_true", help="print it as text")
    parser.add_argument("--output", metavar="FILE", help="where to write the page")


def _replay(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run's folder")
    parser.add_argument("--config", metavar="FILE", help="the rules to try; by default the run's own")
    parser.add_argument("--json", action="store_true", help="print JSON")


_COMMANDS = {
    "exec": ("run one job and guard it", _exec),
    "run": ("guard this machine's jobs, as a daemon", _run),
    "status": ("print every pool's reading", _status),
    "top": ("watch pools, jobs and events live", _top),
    "report": ("render an incident as a page or as text", _report),
    "replay": ("show what other rules would have done in an incident", _replay),
    "doctor": ("say what this machine and its torch can do, and what is wrong", _doctor),
    "config": ("check, show or start a config", _config),
    "service": ("install the systemd service", _service),
}
