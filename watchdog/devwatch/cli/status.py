"""devwatch status"""

import json
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from devwatch import limits
from devwatch.errors import UserError
from devwatch.ipc.client import ask_daemon
from devwatch.outputs.views import job_label, job_state, reading_view, user_name
from devwatch.sources.kernel_files import ROOT
from devwatch.sources.survey import read_every_pool
from devwatch.text import format_bytes, printable

_WITHOUT_DAEMON = {"jobs": [], "other_jobs": 0, "rules": []}


def main(arguments: Namespace) -> int:
    root = Path(arguments.root) if arguments.root else ROOT
    if arguments.root and not (root / "proc").is_dir() and not (root / "sys").is_dir():
        raise UserError(f"--root: {root} has no proc or sys folder")
    fractions = limits.read_fractions(os.environ)
    from_daemon = None if arguments.root else ask_daemon()
    status = {
        "readings": [reading_view(reading, fractions) for reading in read_every_pool(root)],
        "daemon": from_daemon is not None,
        **{key: (from_daemon or {}).get(key, default) for key, default in _WITHOUT_DAEMON.items()},
    }
    print(json.dumps(status, indent=2) if arguments.json else _as_text(status))
    return 0


def _as_text(status: dict[str, Any]) -> str:
    lines = [f"{'source':<10}{'total':>11}{'free':>11}{'usable':>11}  pool"]
    for reading in status["readings"]:
        sizes = "".join(f"{_size(reading[key]):>11}" for key in ("total", "free", "usable"))
        note = f" ({reading['reason']})" if "reason" in reading else ""
        lines.append(f"{reading['source']:<10}{sizes}  {reading['pool']}{note}")
    if status["daemon"]:
        lines += ["", *_jobs(status["jobs"], status["other_jobs"]), "", *_rules(status["rules"])]
    return "\n".join(map(printable, lines))


def _jobs(jobs: list[dict[str, Any]], others: int) -> Iterator[str]:
    yield f"{'job':<24} {'PID':>7}  {'user':<10} {'state':<9}  memory"
    for job in jobs:
        use = ", ".join(f"{source} {_size(amount)}" for source, amount in job["use"].items() if amount != 0)
        yield f"{job_label(job):<24} {job['pid']:>7}  {user_name(job['uid']):<10} {job_state(job):<9}  {use}"
    if others or not jobs:
        yield f"({others} not shown)" if others else "(none)"


def _rules(rules: list[dict[str, Any]]) -> Iterator[str]:
    """A line for each rule and state."""
    sources: dict[tuple[str, str], dict[str, None]] = {}
    for rule in rules:
        sources.setdefault((rule["rule"], rule["state"]), {})[rule["source"]] = None
    yield f"{'rule':<40} {'state':<8} on"
    for (name, state), watched in sources.items():
        yield f"{name:<40} {state:<8} {', '.join(watched)}"


def _size(amount: int | None) -> str:
    return "unknown" if amount is None else format_bytes(amount)
