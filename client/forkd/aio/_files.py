"""A guest's files."""

from __future__ import annotations

import builtins
import errno
import os
from contextlib import closing

from .. import _asyncio_runtime as runtime
from .. import _local_files, _messages, _wire, errors, proto
from ..values import FileChange, FileInfo, Path
from ._connection import Call, Session
from ._process import DEFAULT_MAX_BYTES
from ._streams import Stream, accepted

_MAX_LIST_BYTES = 256 << 20
_Request = proto.FileRequest


class Files:
    """The files of a sandbox, with the rights of one of its users. A relative path starts at that user's home."""

    def __init__(self, session: Session, sandbox: str, user: str = "") -> None:
        self._session = session
        self._sandbox = sandbox
        self._user = user

    def as_user(self, user: str) -> Files:
        return Files(self._session, self._sandbox, user)

    async def read(self, path: Path, *, max_size: int | None = DEFAULT_MAX_BYTES) -> bytes:
        """Raises ExhaustedError if the file has more than `max_size` bytes."""
        contents = bytearray()
        async with Stream(await self._open(path, _Request(read=_Request.Read())), _contents_in) as pieces:
            async for piece in pieces:
                contents += piece
                if max_size is not None and len(contents) > max_size:
                    raise errors.ExhaustedError(f"{path} has over {max_size} bytes; stream it or raise max_size")
        return bytes(contents)

    async def read_text(self, path: Path, encoding: str = "utf-8") -> str:
        return (await self.read(path)).decode(encoding)

    async def stream(self, path: Path) -> Stream[bytes]:
        """Gives a file's contents in pieces."""
        call = await self._open(path, _Request(read=_Request.Read()), own_connection=True)
        return Stream(await accepted(call), _contents_in)

    async def write(
        self, path: Path, data: runtime.Source, *, mode: int | None = None, parents: bool = True
    ) -> FileInfo:
        """Replaces a file's contents in place, from bytes, text, a binary file or an iterable of bytes."""
        request = _Request(write=_Request.Write(mode=mode, make_parents=parents))
        async with await self._open(path, request, own_connection=True) as call:
            async for block in runtime.blocks(data):
                for piece in _wire.pieces(block, _wire.MAX_CONTENTS_BYTES):
                    await _send_items(call, [proto.FileItem(contents=piece)])
            await _send_items(call, [], end=True)
            return (await _entries_of(call, 1))[0]

    async def stat(self, path: Path, *, follow_links: bool = True) -> FileInfo:
        return await self._one_entry(path, _Request(stat=_Request.Stat(follow_link=follow_links)))

    async def exists(self, path: Path) -> bool:
        try:
            await self.stat(path)
        except errors.NotFoundError:
            # A missing sandbox has the same code, and must not pass for a missing file.
            await self.stat("/")
            return False
        return True

    async def list(self, path: Path, *, depth: int = 1, max_entries: int = 1_000_000) -> builtins.list[FileInfo]:
        """Returns what a folder holds, down to `depth` levels, sorted by path."""
        async with await self._open(path, _Request(list=_Request.List(depth=depth))) as call:
            return sorted(await _entries_of(call, max_entries, may_be_empty=True), key=lambda entry: entry.path)

    async def mkdir(self, path: Path, *, mode: int | None = None, parents: bool = True) -> FileInfo:
        """Raises ConflictError if the path exists."""
        return await self._one_entry(path, _Request(make_folder=_Request.MakeFolder(mode=mode, make_parents=parents)))

    async def move(self, path: Path, to: Path) -> FileInfo:
        return await self._one_entry(path, _Request(move=_Request.Move(to=_messages.encoded(to))))

    async def remove(self, path: Path, *, recursive: bool = False) -> None:
        async with await self._open(path, _Request(remove=_Request.Remove(recursive=recursive))) as call:
            await _entries_of(call, 0, may_be_empty=True)

    async def watch(self, path: Path, *, recursive: bool = False) -> Stream[FileChange]:
        """Gives each change to a folder from the moment that this returns."""
        call = await self._open(path, _Request(watch=_Request.Watch(recursive=recursive)), own_connection=True)
        return Stream(await accepted(call), _changes_in)

    async def upload(self, source: Path, path: Path) -> None:
        """Copies a local file or folder to `path`. If that is a folder, a file goes into it and a folder is merged."""
        name = b"" if os.path.isdir(source) else os.path.basename(os.fsencode(source))
        request = _Request(write_tree=_Request.WriteTree(name=name))
        async with await self._open(path, request, own_connection=True) as call:
            for items in _local_files.read_tree(source):
                await _send_items(call, items)
            await _send_items(call, [], end=True)
            await _entries_of(call, 0, may_be_empty=True)

    async def download(self, path: Path, destination: Path) -> None:
        """Copies a file or folder to `destination`, which appears once all has arrived.

        A file replaces a file, and a folder an empty folder. The guest cannot make this write anywhere else, but it
        chooses how much it sends, and where the symbolic links in a folder point.
        """
        if os.path.isdir(destination) and os.listdir(destination):
            raise FileExistsError(errno.EEXIST, "name the copy itself, not a folder to put it in", str(destination))
        request = _Request(read_tree=_Request.ReadTree(follow_link=True))
        with _local_files.staged(destination) as root, closing(_local_files.TreeWriter(root)) as writer:
            async with await self._open(path, request, own_connection=True) as call:
                while (reply := await call.receive()) is not None:
                    for item in reply.file_items.items:
                        writer.add(item)
            writer.finish()

    async def _open(self, path: Path, request: proto.FileRequest, *, own_connection: bool = False) -> Call:
        request.sandbox, request.user, request.path = self._sandbox, self._user, _messages.encoded(path)
        return await self._session.open(proto.Request(files=request), own_connection=own_connection)

    async def _one_entry(self, path: Path, request: proto.FileRequest) -> FileInfo:
        async with await self._open(path, request) as call:
            return (await _entries_of(call, 1))[0]


def _contents_in(reply: proto.Reply) -> list[bytes]:
    return [item.contents for item in reply.file_items.items if item.contents]


def _changes_in(reply: proto.Reply) -> list[FileChange]:
    return [_messages.file_change(item.change) for item in reply.file_items.items if item.HasField("change")]


async def _send_items(call: Call, items: list[proto.FileItem], *, end: bool = False) -> None:
    request = proto.Request(file_items=proto.FileItems(items=items, end=end))
    if not await call.send(request, sum(map(_wire.item_cost, items))):
        call.raise_if_failed()
        raise errors.GuestFailedError("the guest ended a write before it had everything")


async def _entries_of(call: Call, most: int, *, may_be_empty: bool = False) -> list[FileInfo]:
    entries: list[FileInfo] = []
    size = 0
    while (reply := await call.receive()) is not None:
        size += reply.ByteSize()
        if size > _MAX_LIST_BYTES:
            raise errors.ExhaustedError(f"the guest's list is larger than {_MAX_LIST_BYTES} bytes")
        entries += [_messages.file_info(item.entry) for item in reply.file_items.items]
        if len(entries) > most:
            raise errors.ExhaustedError(f"the guest sent more than {most} entries")
    if not entries and not may_be_empty:
        raise errors.GuestFailedError("the guest did not describe the file")
    return entries
