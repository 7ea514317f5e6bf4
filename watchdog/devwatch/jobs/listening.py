"""The sockets on which a supervisor listens."""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from devwatch import protocol
from devwatch.errors import UserError

_BACKLOG = 256


@contextlib.contextmanager
def private_socket() -> Iterator[tuple[socket.socket, str]]:
    """A socket with a name of its own, for one `exec`."""
    name = f"devwatch-{os.urandom(12).hex()}"
    address = f"@{name}" if sys.platform == "linux" else f"/tmp/{name}.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(protocol.socket_address(address))
        listener.listen(_BACKLOG)
        try:
            yield listener, address
        finally:
            if not address.startswith("@"):
                Path(address).unlink(missing_ok=True)


@contextlib.contextmanager
def daemon_socket(path: Path) -> Iterator[socket.socket]:
    """Binding would replace a live daemon's socket, so a lock beside it comes first."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.is_socket():
                path.unlink()
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o666 if os.geteuid() == 0 else 0o600)  # root's daemon serves every user
            listener.listen(_BACKLOG)
        except BlockingIOError:
            raise UserError(f"another devwatch is listening on {path}; stop it, or give --socket") from None
        except OSError as error:
            raise UserError(f"cannot listen on {path}: {error.strerror or error}; give --socket") from None
        yield listener
