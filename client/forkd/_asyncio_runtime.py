"""What forkd.aio runs on. _thread_runtime.py has the same names."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, BinaryIO, TypeAlias

from . import _wire

Source: TypeAlias = bytes | str | BinaryIO | Iterable[bytes] | AsyncIterable[bytes]
Lock = asyncio.Lock

# The event loop holds its tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


async def blocks(source: Source) -> AsyncIterator[bytes | str]:
    if isinstance(source, AsyncIterable):
        async for given in source:
            yield given
    else:
        for block in _wire.blocks(source):
            yield block


def spawn(work: Callable[[], Coroutine[Any, Any, None]]) -> Callable[[], object]:
    """Returns a function that stops it."""
    task = asyncio.create_task(work(), name="forkd")
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task.cancel


class Monitor:
    """As threading.Condition. Between two awaits there is nobody to lock out."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def notify_all(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait_for(self, ready: Callable[[], bool], timeout: float | None = None) -> bool:
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            self.notify_all()

        timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, expire)
        try:
            while not ready() and not expired:
                await self._changed.wait()
        finally:
            if timer is not None:
                timer.cancel()
        return ready()


class Socket:
    def __init__(self, raw: socket.socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.raw = raw
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, path: str) -> Socket:
        raw = socket.socket(socket.AF_UNIX)
        try:
            raw.setblocking(False)
            # A full backlog gives EAGAIN, which asyncio would take for a connection that is under way.
            while True:
                try:
                    raw.connect(path)
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.01)
            return cls(raw, *await asyncio.open_unix_connection(sock=raw))
        except BaseException:
            raw.close()
            raise

    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def receive(self, count: int) -> bytes:
        return await self._reader.readexactly(count)

    def close(self) -> None:
        self._writer.transport.abort()
