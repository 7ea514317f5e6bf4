"""Accepts connections on the supervisor's Unix socket and hands each peer to the roster."""

import contextlib
import socket
from collections import Counter

import anyio
import msgspec

from devwatch import protocol
from devwatch.jobs.peers import Channel, Hello, Peer
from devwatch.jobs.roster import Roster

CONNECTIONS_PER_USER = 256
MOST_CONNECTIONS = 768  # leaves room under the usual limit of 1,024 descriptors
CONNECTIONS_PER_SECOND = 200
HELLO_SECONDS = 5.0


async def serve(listener: socket.socket, roster: Roster) -> None:
    by_user: Counter[int] = Counter()

    async def converse(connection: socket.socket, pid: int, uid: int) -> None:
        try:
            with connection, contextlib.suppress(ValueError, TimeoutError):  # garbage only ends its own talk
                await _converse(Channel(connection), pid, uid, roster)
        finally:
            by_user[uid] -= 1

    listener.setblocking(False)
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(listener)
            with contextlib.suppress(OSError):
                connection, _ = listener.accept()
                connection.setblocking(False)
                pid, uid = protocol.peer_credentials(connection)
                if by_user[uid] >= CONNECTIONS_PER_USER or by_user.total() >= MOST_CONNECTIONS:
                    connection.close()
                else:
                    by_user[uid] += 1
                    tasks.start_soon(converse, connection, pid, uid)
            await anyio.sleep(1 / CONNECTIONS_PER_SECOND)


async def _converse(channel: Channel, pid: int, uid: int, roster: Roster) -> None:
    async with contextlib.aclosing(channel.messages()) as messages:
        with anyio.fail_after(HELLO_SECONDS):
            hello = msgspec.convert(await anext(messages, None), Hello)
        peer = Peer(channel, pid, uid, hello)
        if not await roster.admit(peer):
            return
        try:
            async for message in messages:
                if report := peer.receive(message):
                    roster.hear(peer, report)
        finally:
            peer.disconnect()
            roster.dismiss(peer)
