"""One exception for each code of proto/error.proto, and those about a command's outcome."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import proto

if TYPE_CHECKING:
    from .values import Result


def printable(text: str) -> str:
    """Escapes what a terminal would act on, since a guest may have chosen it."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class ForkdError(Exception):
    """The base of all that this package raises, except for wrong arguments and failures of local files."""


class InternalError(ForkdError):
    """The daemon failed, or gave a code that this package does not know."""


class InvalidArgumentError(ForkdError):
    """The request is wrong as it stands."""


class NotFoundError(ForkdError):
    """There is no such sandbox, snapshot, pool, volume, file or detached command."""


class ConflictError(ForkdError):
    """The object is not in a state that allows this."""


class ExhaustedError(ForkdError):
    """Memory, disk, descriptors or a stated limit ran out.

    If admission control refused the request, `resource` names the limit, and `retry_after` is how many seconds to
    wait. That is None if the same request can never succeed, or if this was no refusal.
    """

    def __init__(self, message: str, resource: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.resource = resource
        self.retry_after = retry_after


class UnsupportedError(ForkdError):
    """This host or version cannot do it."""


class DamagedError(ForkdError):
    """Stored data failed its check."""


class GuestFailedError(ForkdError):
    """The guest stopped, or broke the protocol."""


class TimedOutError(ForkdError, TimeoutError):
    """Something took longer than it was given."""


class UnavailableError(ForkdError):
    """The daemon cannot be reached, or is stopping. The next call connects anew."""


class PermissionDeniedError(ForkdError):
    """The tenant, or the guest's user, may not do this."""


class CancelledError(ForkdError):
    """The call was closed, or what it worked on was removed."""


class CommandError(ForkdError):
    """A command ended with a status other than 0. `result` has that, and its output."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        outcome = "ran out of time" if self.result.timed_out else f"ended with status {self.result.status}"
        said = printable(self.result.stderr[-500:].decode(errors="replace").strip())
        return f"the command {outcome}" + (f": {said}" if said else "")


class CommandTimedOutError(CommandError, TimedOutError):
    """A command was killed because its `timeout` ran out."""


_BY_CODE: dict[int, type[ForkdError]] = {
    proto.Error.INTERNAL: InternalError,
    proto.Error.INVALID_ARGUMENT: InvalidArgumentError,
    proto.Error.NOT_FOUND: NotFoundError,
    proto.Error.CONFLICT: ConflictError,
    proto.Error.UNSUPPORTED: UnsupportedError,
    proto.Error.DAMAGED: DamagedError,
    proto.Error.GUEST_FAILED: GuestFailedError,
    proto.Error.TIMEOUT: TimedOutError,
    proto.Error.UNAVAILABLE: UnavailableError,
    proto.Error.PERMISSION_DENIED: PermissionDeniedError,
    proto.Error.CANCELLED: CancelledError,
}


def from_proto(error: proto.Error) -> ForkdError:
    message = printable(error.message)
    if error.code == proto.Error.EXHAUSTED:
        return ExhaustedError(message, error.resource or None, error.retry_after_ms / 1000 or None)
    return _BY_CODE.get(error.code, InternalError)(message)
