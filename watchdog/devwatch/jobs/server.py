"""Accepts connections on the supervisor's Unix socket and hands each peer to the roster.

Every limit is counted for each user apart, so that one user's flood costs the others nothing.
"""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
import msgspec

from devwatch import protocol
from devwatch.jobs.allowance import Allowance
from devwatch.jobs.peers import Channel, Hello, Peer, reading_allowance
from devwatch.jobs.roster import Roster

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


@dataclass
class Account:
    connections: int = 0
    connecting: Allowance = field(
        default_factory=lambda: Allowance(USER_CONNECTIONS_PER_SECOND, USER_CONNECTION_BURST)
    )
    reading: Allowance = field(default_factory=reading_allowance)
    complaining: Allowance = field(default_factory=lambda: Allowance(1 / COMPLAINT_SECONDS, 1))


class Door:
    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}
        self._connections = 0

    def open_for(self, uid: int) -> str | None:
        """Why not. Otherwise the connection is counted, until `close_for`."""
        if len(self.accounts) > MOST_USERS_REMEMBERED:
            self.accounts = {user: account for user, account in self.accounts.items() if account.connections}
        account = self.accounts[uid] = self.accounts.get(uid) or Account()
        most = CONNECTIONS_PER_USER if self._connections < SHARED_CONNECTIONS else RESERVED_PER_USER
        if account.connections >= most or self._connections >= MOST_CONNECTIONS:
            return "too many connections"
        if not account.connecting.take():
            return "it connects too often"
        account.connections += 1
        self._connections += 1
        return None

    def close_for(self, uid: int) -> None:
        self.accounts[uid].connections -= 1
        self._connections -= 1


async def serve(listener: socket.socket, roster: Roster, on_refusal: OnRefusal = lambda *_: None) -> None:
    door = Door()

    def complain(pid: int, uid: int, why: str) -> None:
        if door.accounts[uid].complaining.take():
            on_refusal(pid, uid, why)

    async def attend(connection: socket.socket, pid: int, uid: int) -> None:
        with connection:
            if why := await _converse(Channel(connection, door.accounts[uid].reading), pid, uid, roster):
                complain(pid, uid, why)
        door.close_for(uid)

    listener.setblocking(False)
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(listener)
            with contextlib.suppress(OSError):
                for _ in range(REFUSALS_PER_TURN):
                    connection, _address = listener.accept()
                    connection.setblocking(False)
                    pid, uid = protocol.peer_credentials(connection)
                    if (why := door.open_for(uid)) is None:
                        tasks.start_soon(attend, connection, pid, uid)
                        break
                    connection.close()
                    complain(pid, uid, why)
            await anyio.sleep(TURN_SECONDS)


async def _converse(channel: Channel, pid: int, uid: int, roster: Roster) -> str | None:
    """Returns why the peer was turned away, if it was. Garbage ends only its own connection."""
    try:
        async with contextlib.aclosing(channel.messages()) as messages:
            with anyio.fail_after(HELLO_SECONDS):
                hello = msgspec.convert(await anext(messages, None), Hello)
            peer = Peer(channel, pid, uid, hello)
            if not await roster.admit(peer):
                return None if hello.role == "client" else "the process is not its own to announce"
            try:
                async for message in messages:
                    if report := peer.receive(message):
                        roster.hear(peer, report)
            finally:
                peer.disconnect()
                roster.dismiss(peer)
    except (ValueError, TimeoutError):
        return "it sent no valid message"
    return None
