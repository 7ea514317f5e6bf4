"""devwatch exec. Everything is checked before the job starts, and the supervisor loads while the job does."""

import contextlib
import os
import signal
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from devwatch import limits
from devwatch.config import options
from devwatch.config.units import parse_size
from devwatch.errors import UserError, located
from devwatch.ipc.listening import private_socket
from devwatch.launcher.environment import job_environment
from devwatch.launcher.launching import Launch, end_as
from devwatch.launcher.run_folder import RunFolder
from devwatch.protocol import DEFAULT_OUTPUT_DIR
from devwatch.sources.cgroup import read_cgroup
from devwatch.sources.host import Host

if TYPE_CHECKING:
    from devwatch.config.settings import Settings

# With less room than this, a job could use it all while the supervisor loads, so the supervisor loads first.
ROOM_FOR_A_HEAD_START = 2 << 30


def main(arguments: Namespace) -> NoReturn:
    flags = vars(arguments)
    argv = arguments.argv[1:] if arguments.argv[:1] == ["--"] else arguments.argv
    if not argv:
        raise UserError("no command to run; write it after --, as in `devwatch exec -- python train.py`")
    if arguments.restarts < 0:
        raise UserError("--restarts: cannot be negative")
    if arguments.resume and not Path(arguments.resume).exists():
        raise UserError(f"--resume: {arguments.resume} does not exist")
    fractions, limit = limits.read_fractions(os.environ), _limit(flags)
    settings = _settings(flags) if options.changes_config(flags) else None  # the defaults need no check
    log_file = options.open_log_file(flags)
    if _room(limit) < ROOM_FOR_A_HEAD_START:
        import_module("devwatch.supervisor.wrapper")

    status = None
    with contextlib.ExitStack() as stack:
        listener, address = stack.enter_context(private_socket())
        folder, folder_problem = _claim_folder(flags, argv)
        if folder:
            stack.callback(lambda: folder.release(finished=status == 0))
        environ = job_environment(
            os.environ,
            address,
            run_dir=folder and folder.path,
            resume_dir=arguments.resume and Path(arguments.resume).absolute(),
            save_on_sigterm=settings and any(rule.on_signal and rule.saves for rule in settings.config.rules),
            dry_run=settings and settings.config.dry_run,
        )
        path = folder.path if folder else None
        launch = Launch(
            argv, environ, fractions, limit, arguments.restarts, listener, address, path, folder_problem
        )
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if inherited ignored, the job's status would be lost
        stack.callback(launch.relay.close)
        launch.start()
        status = _supervise(launch, settings, log_file)
    end_as(status)


def _settings(flags: dict[str, object]) -> "Settings":
    from devwatch.config.settings import resolve  # slow to load, and the job is waiting

    return resolve(flags)


def _supervise(launch: Launch, settings: "Settings | None", log_file: int | None) -> int:
    """Whatever goes wrong in devwatch, the job runs on and its status is passed on."""
    try:
        import anyio

        from devwatch.outputs.log import EventLog
        from devwatch.supervisor.wrapper import Wrapper

        settings = settings or _settings({})
        log = EventLog(settings.config, log_file, unspoken=("started", "stopped", "incident_written"))
        try:
            return anyio.run(Wrapper(launch, settings, log).run)
        finally:
            log.close()
    except Exception:  # noqa: BLE001
        launch.relay.before_sigterm = lambda: None
        launch.listener.close()
        with contextlib.suppress(Exception):
            sys.excepthook(*sys.exc_info())
            print("devwatch: failed; the job runs on unguarded", file=sys.stderr)
        return launch.process.wait()


def _limit(flags: dict[str, object]) -> int | None:
    origin, text = options.choose("limit", flags)
    if text is None:
        return None
    with located(origin):
        if (limit := parse_size(text)) < 1 << 20:
            raise ValueError(f"{text} is under 1MiB, which no job fits in")
    return limit


def _room(limit: int | None) -> int:
    sizes = [limit, *(pool.free for pool in (Host().read(), read_cgroup()) if pool)]
    return min((size for size in sizes if size is not None), default=0)


def _claim_folder(flags: dict[str, object], argv: list[str]) -> tuple[RunFolder | None, str | None]:
    """A read-only working directory is no reason not to guard the job, but a folder that was asked for is."""
    origin, chosen = options.choose("output_dir", flags)
    output_dir = Path(chosen or DEFAULT_OUTPUT_DIR)
    try:
        return RunFolder(output_dir, argv, os.environ), None
    except OSError as error:
        problem = f"cannot write in {output_dir}: {error.strerror}"
        if chosen:
            raise UserError(f"{origin}: {problem}") from None
        return None, f"{problem}; give --output-dir, or nothing can be saved"
