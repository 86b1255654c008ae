"""Frames, their limits, and where the socket is. docs/api.md is the specification."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from . import proto
from .errors import InvalidArgumentError

HEADER_BYTES = 4
MAX_FRAME_BYTES = 4 << 20
MAX_DATA_BYTES = 60 << 10
WINDOW_BYTES = 256 << 10
ITEM_BYTES = 128
MAX_CONTENTS_BYTES = MAX_DATA_BYTES - ITEM_BYTES
MAX_VOLUME_DATA_BYTES = 1 << 20
_SYSTEM_SOCKET = "/run/forkd/forkd.sock"


def default_socket_path() -> str:
    if path := os.environ.get("FORKD_SOCKET"):
        return path
    if os.geteuid() == 0:
        return _SYSTEM_SOCKET
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    own = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or os.path.join(state, "forkd"), "forkd.sock")
    return own if os.path.exists(own) or not os.access(_SYSTEM_SOCKET, os.W_OK) else _SYSTEM_SOCKET


def frame(request: proto.Request) -> bytes:
    body = request.SerializeToString()
    # The daemon would hang up, on all other calls too.
    if len(body) > MAX_FRAME_BYTES:
        raise InvalidArgumentError(f"a request of {len(body)} bytes does not fit in a frame")
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def item_cost(item: proto.FileItem) -> int:
    return ITEM_BYTES + len(item.contents) + len(item.entry.path) + len(item.entry.link_target)


def pieces(data: bytes | str, limit: int) -> Iterator[bytes]:
    view = memoryview(data.encode() if isinstance(data, str) else data).cast("B")
    return (bytes(view[start : start + limit]) for start in range(0, len(view), limit))


def blocks(source: bytes | str | BinaryIO | Iterable[bytes]) -> Iterator[bytes | str]:
    if isinstance(source, bytes | str):
        yield source
    elif isinstance(source, bytearray | memoryview):
        yield bytes(source)
    elif hasattr(source, "read"):
        # Iterating over a file would go by lines. read1 returns what a pipe has, without waiting for more.
        read = getattr(source, "read1", source.read)
        while block := read(MAX_CONTENTS_BYTES):
            yield block
    else:
        yield from source
