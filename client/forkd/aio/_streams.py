"""Calls that stay open: runs of values, and TCP connections into a guest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from .. import _wire, errors, proto
from ._connection import Call

Value = TypeVar("Value")


class Stream(Generic[Value]):
    """Values as they arrive. Iterate over it in a `with` block, or close it if you stop early."""

    def __init__(self, call: Call, values_in: Callable[[proto.Reply], Iterable[Value]]) -> None:
        self._call = call
        self._values_in = values_in
        self._values: deque[Value] = deque()

    async def __aenter__(self) -> Stream[Value]:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __aiter__(self) -> Stream[Value]:
        return self

    async def __anext__(self) -> Value:
        value = await self.read()
        if value is None:
            raise StopAsyncIteration
        return value

    async def read(self, timeout: float | None = None) -> Value | None:
        """Returns the next value, or None at the end. After a TimedOutError you can read on."""
        while not self._values:
            reply = await self._call.receive(timeout)
            if reply is None:
                return None
            self._values.extend(self._values_in(reply))
        return self._values.popleft()

    async def close(self) -> None:
        await self._call.close()


async def accepted(call: Call) -> Call:
    """Waits for the first reply, so that a refusal is raised where the call is made."""
    try:
        await call.peek()
    except BaseException:
        await call.close()
        raise
    return call


class GuestSocket:
    """A TCP connection to a port of a guest's loopback. One thread or task may send while another receives."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._received_end = False
        self._sent_end = False

    async def __aenter__(self) -> GuestSocket:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def send(self, data: bytes) -> None:
        """Sends all of it."""
        for piece in _wire.pieces(data, _wire.MAX_DATA_BYTES):
            if self._sent_end or not await self._call.send(proto.Request(data=proto.Data(bytes=piece)), len(piece)):
                self._call.raise_if_failed()
                raise errors.ConflictError("the connection has been shut down")

    async def shutdown(self) -> None:
        """Tells the guest that nothing more follows. You can still receive."""
        if not self._sent_end:
            self._sent_end = True
            await self._call.send(proto.Request(data=proto.Data(end=True)))

    async def receive(self, timeout: float | None = None) -> bytes:
        """Returns the next bytes, or none once the guest has closed its side."""
        while not self._received_end:
            reply = await self._call.receive(timeout)
            self._received_end = reply is None or reply.data.end
            if reply is not None and reply.data.bytes:
                return reply.data.bytes
        return b""

    async def close(self) -> None:
        """Resets the connection unless both sides have ended it, so what is still on its way may be lost."""
        await self._call.close()
