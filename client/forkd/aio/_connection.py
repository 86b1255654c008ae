"""Calls over connections. Each connection has a reader in the background, so nobody who writes can stall it."""

from __future__ import annotations

import itertools
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import DecodeError

from .. import _asyncio_runtime as runtime
from .. import _wire, errors, proto

# Of replies that a call's owner has not taken. Beyond it the connection is not read, which holds the guest back.
_MAX_QUEUED_BYTES = 1 << 20
# What a queued reply costs in memory apart from its bytes.
_REPLY_BYTES = 512
# The daemon confirms a cancellation at once, unless it hangs.
_CANCEL_SECONDS = 5


class Call:
    def __init__(self, connection: Connection, number: int, owns_connection: bool) -> None:
        self._connection = connection
        self._owns_connection = owns_connection
        self._number = number
        self._monitor = runtime.Monitor()
        self._replies: deque[tuple[proto.Reply, int]] = deque()
        self._queued_bytes = 0
        self._window_bytes = _wire.WINDOW_BYTES
        self._failure: BaseException | None = None
        self._closed = False
        self._ended = False
        self.keeps_replies = False
        """Even those that arrive after `close`."""

    async def __aenter__(self) -> Call:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def send(self, request: proto.Request, cost: int = 0) -> bool:
        """Waits until the window has room for `cost` bytes. Returns False, and sends nothing, if the call is over."""
        request.id = self._number
        frame = _wire.frame(request)
        with self._monitor:
            await self._monitor.wait_for(lambda: self._over() or self._window_bytes >= cost)
            if self._over():
                return False
            self._window_bytes -= cost
        await self._connection.send(frame)
        return True

    async def peek(self, timeout: float | None = None) -> proto.Reply | None:
        """Returns the next reply, or None after the last. An error is raised once the replies before it are taken."""
        with self._monitor:
            return await self._front(timeout)

    async def receive(self, timeout: float | None = None) -> proto.Reply | None:
        with self._monitor:
            reply = await self._front(timeout)
            if reply is not None:
                self._queued_bytes -= self._replies.popleft()[1]
                self._monitor.notify_all()
            return reply

    async def expect(self) -> proto.Reply:
        reply = await self.receive()
        if reply is None:
            raise errors.InternalError("the daemon ended a call without its result")
        return reply

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure

    async def close(self) -> None:
        """Cancels the call if it is still open, and waits until the daemon has let go of it."""
        with self._monitor:
            if self._closed:
                return
            self._closed = True
            if not self._ended:
                self._failure = self._failure or errors.CancelledError("the call has been closed")
            self._monitor.notify_all()
        try:
            if not self._ended:
                await self._connection.send(_wire.frame(proto.Request(id=self._number, cancel=proto.Cancel())))
                with self._monitor:
                    await self._monitor.wait_for(lambda: self._ended, _CANCEL_SECONDS)
        finally:
            self._release()

    def fail(self, failure: BaseException, *, ended: bool = False) -> None:
        with self._monitor:
            if not self._ended:
                self._failure = self._failure or failure
                self._ended = ended
            self._monitor.notify_all()

    async def deliver(self, reply: proto.Reply, size: int) -> None:
        with self._monitor:
            await self._monitor.wait_for(lambda: self._over() or self._queued_bytes < _MAX_QUEUED_BYTES)
            if reply.HasField("credit"):
                self._window_bytes += reply.credit.bytes
            elif reply.HasField("error"):
                self._failure = self._failure or errors.from_proto(reply.error)
            elif self.keeps_replies or not self._over():
                self._replies.append((reply, size + _REPLY_BYTES))
                self._queued_bytes += size + _REPLY_BYTES
            self._ended = self._ended or reply.last
            self._monitor.notify_all()
        if reply.last:
            self._release()

    def _release(self) -> None:
        if self._owns_connection:
            self._connection.close()

    def _over(self) -> bool:
        return self._ended or self._failure is not None

    async def _front(self, timeout: float | None) -> proto.Reply | None:
        if not await self._monitor.wait_for(lambda: bool(self._replies) or self._over(), timeout):
            raise errors.TimedOutError(f"nothing arrived within {timeout} s")
        if self._replies:
            return self._replies[0][0]
        self.raise_if_failed()
        return None


class Connection:
    def __init__(self, stream: runtime.Socket) -> None:
        self._socket = stream
        self._owner_pid = os.getpid()
        self._numbers = itertools.count(1)
        self._calls: dict[int, Call] = {}
        self._failure: errors.ForkdError | None = None
        runtime.spawn(self._read)

    @property
    def usable(self) -> bool:
        return self._failure is None and self._owner_pid == os.getpid()

    def new_call(self, *, owns_connection: bool = False) -> Call:
        number = next(self._numbers)
        call = self._calls[number] = Call(self, number, owns_connection)
        if self._failure is not None:
            call.fail(self._failure, ended=True)
        return call

    async def send(self, frame: bytes) -> None:
        # The reader finds out too, and may learn the reason.
        with suppress(OSError):
            await self._socket.send(frame)

    def hang_up(self) -> None:
        """Safe from any thread. After a fork, the socket is still the parent's."""
        if self._owner_pid == os.getpid():
            with suppress(OSError):
                self._socket.raw.shutdown(socket.SHUT_RDWR)

    def close(self, failure: errors.ForkdError | None = None) -> None:
        if not self.usable:
            return
        self._failure = failure or errors.CancelledError("the client has been closed")
        self.hang_up()
        for call in self._calls.copy().values():
            call.fail(self._failure, ended=True)

    async def _read(self) -> None:
        failure: errors.ForkdError = errors.UnavailableError("the daemon closed the connection")
        try:
            while self._failure is None:
                await self._read_reply()
        except errors.ForkdError as error:
            failure = error
        except DecodeError:
            failure = errors.UnavailableError("what answers on the socket is not forkd")
        except (OSError, EOFError):
            pass
        finally:
            self.close(failure)
            self._socket.close()

    async def _read_reply(self) -> None:
        size = int.from_bytes(await self._socket.receive(_wire.HEADER_BYTES), "big")
        if size > _wire.MAX_FRAME_BYTES:
            raise DecodeError
        reply = proto.Reply.FromString(await self._socket.receive(size))
        if reply.id == 0:
            raise errors.from_proto(reply.error)
        call = self._calls.get(reply.id)
        if call is not None:
            await call.deliver(reply, size)
            if reply.last:
                del self._calls[reply.id]


class Session:
    """A client's connections. Output that is not read holds back its whole connection, so a call whose replies are
    taken at the user's pace gets one of its own. All others share one."""

    def __init__(self, path: str, key: str | None) -> None:
        self.path = path
        self._key = key
        self._closed = False
        self._shared: Connection | None = None
        self._connecting = runtime.Lock()
        self._connections: set[Callable[[], Connection | None]] = set()

    async def open(self, request: proto.Request, *, own_connection: bool = False) -> Call:
        # Before anything has to be undone.
        _wire.frame(request)
        connection = await (self._connect() if own_connection else self._shared_connection())
        call = connection.new_call(owns_connection=own_connection)
        try:
            await call.send(request)
        except BaseException:
            await call.close()
            raise
        return call

    async def call(self, request: proto.Request) -> proto.Reply:
        """Returns all of a call's replies merged into one, which joins the parts of a list."""
        async with await self.open(request) as call:
            merged = await call.expect()
            while (part := await call.receive()) is not None:
                merged.MergeFrom(part)
            return merged

    async def make_sandboxes(self, request: proto.Request) -> list[proto.Sandbox]:
        call = await self.open(request)
        call.keeps_replies = True
        made: list[proto.Sandbox] = []

        async def collect() -> None:
            while (reply := await call.receive()) is not None:
                made.extend(reply.sandboxes.sandboxes)

        try:
            await collect()
        except errors.ForkdError:
            raise
        except BaseException:
            # The caller was interrupted. If the reply was on its way by then, nobody else knows of these sandboxes.
            await call.close()
            with suppress(errors.ForkdError):
                await collect()
            for sandbox in () if request.create.idempotency_key else made:
                with suppress(errors.ForkdError):
                    await self.call(proto.Request(remove=proto.SandboxRef(id=sandbox.id)))
            raise
        return made

    def close(self) -> None:
        self._closed = True
        for reference in self._connections.copy():
            if (connection := reference()) is not None:
                connection.close()

    async def _shared_connection(self) -> Connection:
        if self._shared is not None and self._shared.usable:
            return self._shared
        async with self._connecting:
            if self._shared is None or not self._shared.usable:
                self._shared = await self._connect()
                # Its reader would keep it open after the last reference to this object has gone.
                weakref.finalize(self, self._shared.hang_up)
            return self._shared

    async def _connect(self) -> Connection:
        if self._closed:
            raise errors.CancelledError("the client has been closed")
        try:
            connection = Connection(await runtime.Socket.connect(self.path))
        except PermissionError as error:
            raise errors.PermissionDeniedError(
                f"this user may not open {self.path}; join the group that the daemon's socket_group names"
            ) from error
        except OSError as error:
            raise errors.UnavailableError(
                f"cannot reach forkd at {self.path} ({error.strerror or error}); start it, or set FORKD_SOCKET"
            ) from error
        self._connections.add(weakref.ref(connection, self._connections.discard))
        try:
            if self._closed:
                connection.close()
            if self._key:
                call = connection.new_call()
                await call.send(proto.Request(authenticate=proto.AuthenticateRequest(key=self._key)))
                await call.expect()
        except BaseException:
            connection.close()
            raise
        return connection
