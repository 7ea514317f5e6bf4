"""The agent's end of the socket: a thread that listens, and connects again when the supervisor is lost."""

from __future__ import annotations

import contextlib
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from devwatch import protocol

RECONNECT_SECONDS = 1.0
TICK_SECONDS = 0.25


class Link:
    def __init__(
        self,
        addresses: list[str],
        hello: protocol.Message,
        on_message: Callable[[protocol.Message], None],
        on_tick: Callable[[], None],
    ) -> None:
        self._addresses = addresses
        self._hello = hello
        self._on_message = on_message
        self._on_tick = on_tick
        self._connection: socket.socket | None = None
        self._sending = threading.RLock()  # re-entrant: a signal handler may send in the middle of a send
        self.generation = 0  # counts connections, so that an answer never goes to a later supervisor

    def start(self) -> None:
        self._connect()
        threading.Thread(target=self._listen_forever, name="devwatch-agent", daemon=True).start()

    def send(self, kind: str, /, **fields: Any) -> None:
        """Never blocks. A supervisor that has stopped reading is treated as gone."""
        with self._sending:
            connection = self._connection
            if connection is None:
                return
            try:
                connection.sendall(protocol.encode(kind, **fields), getattr(socket, "MSG_NOSIGNAL", 0))
            except OSError:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def abandon_after_fork(self) -> None:
        """Closes the child's copy, without the lock: the thread that may hold it is not in the child."""
        if self._connection is not None:
            self._connection.close()

    def _connect(self) -> None:
        with self._sending:
            self._connection = protocol.connect(self._addresses)
            if self._connection is not None:
                self.generation += 1
                self.send("hello", **self._hello)

    def _listen_forever(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals belong to the job
        while True:
            with contextlib.suppress(Exception):  # whatever went wrong, the job must not hear of it
                if self._connection is None:
                    time.sleep(RECONNECT_SECONDS)
                    self._connect()
                else:
                    self._listen(self._connection)

    def _listen(self, connection: socket.socket) -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        unread = b""
        try:
            while len(unread) <= protocol.MAX_MESSAGE_BYTES:
                self._on_tick()
                if not poller.poll(TICK_SECONDS * 1000):
                    continue
                if not (received := connection.recv(protocol.MAX_MESSAGE_BYTES)):
                    return
                *lines, unread = (unread + received).split(b"\n")
                for line in lines:
                    self._on_message(protocol.decode(line))
        finally:
            with self._sending:
                self._connection = None
                connection.close()
