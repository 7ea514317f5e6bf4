"""Accepts connections on the supervisor's Unix socket and hands each peer to the registry.

Every limit is counted for each user apart, so that one user's flood costs the others nothing.
"""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import anyio
import msgspec

from devwatch import protocol
from devwatch.ipc.peers import Channel, Hello, Peer, Report, read_rate_limit
from devwatch.ipc.rate_limit import TokenBucket

CONNECTIONS_PER_USER = 256
MOST_CONNECTIONS = 768  # leaves room under the usual limit of 1,024 descriptors
# Past this many in all, a user gets only a few, so that it takes many users to shut anyone out.
SHARED_CONNECTIONS, RESERVED_PER_USER = 512, 16
USER_CONNECTIONS_PER_SECOND, USER_CONNECTION_BURST = 20, 512
TURN_SECONDS, REFUSALS_PER_TURN = 0.005, 16  # a turn admits one at most
HELLO_SECONDS = 5.0
COMPLAINT_SECONDS = 60.0
MOST_USERS_REMEMBERED = 1024

OnRefusal = Callable[[int, int, str], None]  # PID, user, why


class PeerHandler(Protocol):
    async def admit(self, peer: Peer) -> bool:
        """Whether a peer that has said hello may stay."""

    def hear(self, peer: Peer, report: Report) -> None: ...

    def dismiss(self, peer: Peer) -> None: ...


@dataclass
class UserQuota:
    connections: int = 0
    connecting: TokenBucket = field(
        default_factory=lambda: TokenBucket(USER_CONNECTIONS_PER_SECOND, USER_CONNECTION_BURST)
    )
    reading: TokenBucket = field(default_factory=read_rate_limit)
    complaining: TokenBucket = field(default_factory=lambda: TokenBucket(1 / COMPLAINT_SECONDS, 1))


class ConnectionLimiter:
    def __init__(self) -> None:
        self.quotas: dict[int, UserQuota] = {}
        self._connections = 0

    def acquire(self, uid: int) -> str | None:
        """Why not. Otherwise the connection is counted, until `release`."""
        if len(self.quotas) > MOST_USERS_REMEMBERED:
            self.quotas = {user: account for user, account in self.quotas.items() if account.connections}
        account = self.quotas[uid] = self.quotas.get(uid) or UserQuota()
        most = CONNECTIONS_PER_USER if self._connections < SHARED_CONNECTIONS else RESERVED_PER_USER
        if account.connections >= most or self._connections >= MOST_CONNECTIONS:
            return "too many connections"
        if not account.connecting.take():
            return "it connects too often"
        account.connections += 1
        self._connections += 1
        return None

    def release(self, uid: int) -> None:
        self.quotas[uid].connections -= 1
        self._connections -= 1


async def serve(
    listener: socket.socket, registry: PeerHandler, on_refusal: OnRefusal = lambda *_: None
) -> None:
    limiter = ConnectionLimiter()

    def complain(pid: int, uid: int, why: str) -> None:
        if limiter.quotas[uid].complaining.take():
            on_refusal(pid, uid, why)

    async def attend(connection: socket.socket, pid: int, uid: int) -> None:
        with connection:
            if why := await _converse(Channel(connection, limiter.quotas[uid].reading), pid, uid, registry):
                complain(pid, uid, why)
        limiter.release(uid)

    listener.setblocking(False)
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(listener)
            with contextlib.suppress(OSError):
                for _ in range(REFUSALS_PER_TURN):
                    connection, _address = listener.accept()
                    connection.setblocking(False)
                    pid, uid = protocol.peer_credentials(connection)
                    if (why := limiter.acquire(uid)) is None:
                        tasks.start_soon(attend, connection, pid, uid)
                        break
                    connection.close()
                    complain(pid, uid, why)
            await anyio.sleep(TURN_SECONDS)


async def _converse(channel: Channel, pid: int, uid: int, registry: PeerHandler) -> str | None:
    """Returns why the peer was turned away, if it was. Garbage ends only its own connection."""
    try:
        async with contextlib.aclosing(channel.messages()) as messages:
            with anyio.fail_after(HELLO_SECONDS):
                hello = msgspec.convert(await anext(messages, None), Hello)
            peer = Peer(channel, pid, uid, hello)
            if not await registry.admit(peer):
                return None if hello.role == "client" else "the process is not its own to announce"
            try:
                async for message in messages:
                    if report := peer.receive(message):
                        registry.hear(peer, report)
            finally:
                peer.disconnect()
                registry.dismiss(peer)
    except (ValueError, TimeoutError):
        return "it sent no valid message"
    return None
