"""What forkd.sync runs on. _asyncio_runtime.py has the same names."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterable
from typing import BinaryIO, TypeAlias

from ._wire import blocks

__all__ = ["Lock", "Monitor", "Socket", "Source", "blocks", "spawn"]

Source: TypeAlias = bytes | str | BinaryIO | Iterable[bytes]
Lock = threading.Lock
Monitor = threading.Condition


def spawn(work: Callable[[], None]) -> Callable[[], None]:
    """Returns a function that stops it as far as that is possible, which for a thread is not at all."""
    threading.Thread(target=work, name="forkd", daemon=True).start()
    return lambda: None


class Socket:
    def __init__(self, raw: socket.socket) -> None:
        self.raw = raw
        self._reader = raw.makefile("rb")
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, path: str) -> Socket:
        raw = socket.socket(socket.AF_UNIX)
        try:
            raw.settimeout(None)
            raw.connect(path)
        except BaseException:
            raw.close()
            raise
        return cls(raw)

    def send(self, data: bytes) -> None:
        with self._sending:
            try:
                self.raw.sendall(data)
            except OSError:
                raise
            except BaseException:
                # After half a frame, nothing that follows would make sense.
                self.raw.shutdown(socket.SHUT_RDWR)
                raise

    def receive(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def close(self) -> None:
        with self._sending:
            self._reader.close()
            self.raw.close()
