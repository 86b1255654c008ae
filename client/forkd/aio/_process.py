"""A running command."""

from __future__ import annotations

from collections.abc import Callable

from .. import _asyncio_runtime as runtime
from .. import _wire, errors, proto
from ..values import Output, Result
from ._connection import Call

DEFAULT_MAX_BYTES = 64 << 20
OutputHandler = Callable[[bytes], object]


class Process:
    """A command that runs in a sandbox. Iterating over it gives its output as that arrives.

    As with a pipe, output that nobody reads holds the command back, and so in the end `write`. One thread or task
    may write while another reads.
    """

    def __init__(self, call: Call, first: proto.Reply | None, *, stdin: bool) -> None:
        self._call = call
        self._stdin_open = stdin
        self._exit: proto.Exit | None = None
        self.pid = first.started.pid if first is not None and first.HasField("started") else None
        """In the guest. None if the program could not be started; `wait` then says why."""

    async def __aenter__(self) -> Process:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __aiter__(self) -> Process:
        return self

    async def __anext__(self) -> Output:
        output = await self.read()
        if output is None:
            raise StopAsyncIteration
        return output

    async def read(self, timeout: float | None = None) -> Output | None:
        """Returns the next output, or None once the command has ended. After a TimedOutError you can read on."""
        while (reply := await self._call.receive(timeout)) is not None:
            if reply.HasField("data"):
                return Output("stderr" if reply.data.channel == proto.Data.STDERR else "stdout", reply.data.bytes)
            if reply.HasField("exit"):
                self._exit = reply.exit
        return None

    async def wait(
        self,
        *,
        on_stdout: OutputHandler | None = None,
        on_stderr: OutputHandler | None = None,
        max_output: int | None = DEFAULT_MAX_BYTES,
    ) -> Result:
        """Waits for the end. The result has the output that was neither read before nor given to a handler.

        If that grows beyond `max_output` bytes, the command is closed and ExhaustedError raised.
        """
        handlers = {"stdout": on_stdout, "stderr": on_stderr}
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        async for stream, data in self:
            if (handler := handlers[stream]) is not None:
                handler(data)
                continue
            kept[stream] += data
            if max_output is not None and sum(map(len, kept.values())) > max_output:
                await self.close()
                raise errors.ExhaustedError(f"the command wrote over {max_output} bytes; stream it or raise max_output")
        if self._exit is None:
            raise errors.InternalError("the daemon ended a command's call without its status")
        ended = self._exit
        return Result(ended.status, bytes(kept["stdout"]), bytes(kept["stderr"]), ended.signal or None, ended.timed_out)

    async def write(self, data: bytes | str) -> bool:
        """Sends all of it to the command's input. Returns False if the command has ended meanwhile."""
        if not self._stdin_open:
            raise errors.ConflictError("the command's input is not open; pass stdin=True, and write before close_stdin")
        for piece in _wire.pieces(data, _wire.MAX_DATA_BYTES):
            if not await self._call.send(proto.Request(data=proto.Data(bytes=piece)), len(piece)):
                self._call.raise_if_failed()
                return False
        return True

    async def close_stdin(self) -> None:
        if self._stdin_open:
            self._stdin_open = False
            await self._call.send(proto.Request(data=proto.Data(end=True)))

    async def signal(self, number: int) -> None:
        await self._call.send(proto.Request(signal=proto.Signal(number=number)))

    async def resize(self, rows: int, columns: int) -> None:
        await self._call.send(proto.Request(resize=proto.TerminalSize(rows=rows, columns=columns)))

    async def close(self) -> None:
        """Kills the command with all that it started, if it still runs. One from `attach` is left running."""
        await self._call.close()

    def _feed(self, source: runtime.Source) -> Callable[[], object]:
        """Writes `source` in the background. A failure to read it is raised to whoever reads the output."""

        async def work() -> None:
            try:
                async for block in runtime.blocks(source):
                    if not await self.write(block):
                        return
                await self.close_stdin()
            except Exception as error:
                self._call.fail(error)

        return runtime.spawn(work)


async def run_to_end(
    call: Call,
    input: runtime.Source | None,
    check: bool,
    on_stdout: OutputHandler | None,
    on_stderr: OutputHandler | None,
    max_output: int | None,
) -> Result:
    """Does the work of `run` for a call whose further replies are a command's, and closes the call."""
    async with Process(call, None, stdin=input is not None) as process:
        stop_feeding = None if input is None else process._feed(input)
        try:
            result = await process.wait(on_stdout=on_stdout, on_stderr=on_stderr, max_output=max_output)
        finally:
            if stop_feeding is not None:
                stop_feeding()
    return result.check() if check or result.timed_out else result
