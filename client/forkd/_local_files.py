"""This machine's end of a copy: trees, as proto/files.proto describes them, and the images of volumes."""

from __future__ import annotations

import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from . import proto
from ._wire import MAX_CONTENTS_BYTES, MAX_DATA_BYTES, MAX_VOLUME_DATA_BYTES, item_cost
from .errors import GuestFailedError
from .values import Path

_KINDS = {stat.S_IFREG: proto.FileInfo.FILE, stat.S_IFDIR: proto.FileInfo.FOLDER, stat.S_IFLNK: proto.FileInfo.SYMLINK}


def _tree_items(path: bytes, relative: bytes, status: os.stat_result) -> Iterator[proto.FileItem]:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return
    yield proto.FileItem(
        entry=proto.FileInfo(
            path=relative,
            kind=kind,
            mode=stat.S_IMODE(status.st_mode),
            size_bytes=status.st_size,
            modified_unix_ns=status.st_mtime_ns,
            link_target=os.readlink(path) if kind == proto.FileInfo.SYMLINK else b"",
        )
    )
    if kind == proto.FileInfo.FILE:
        with open(path, "rb") as file:
            while contents := file.read(MAX_CONTENTS_BYTES):
                yield proto.FileItem(contents=contents)
    elif kind == proto.FileInfo.FOLDER:
        for name in sorted(os.listdir(path)):
            inner = os.path.join(path, name)
            yield from _tree_items(inner, os.path.join(relative, name), os.lstat(inner))


def read_tree(root: Path) -> Iterator[list[proto.FileItem]]:
    """Gives as many items at a time as fit in a message. Only the root is followed if it is a link."""
    status = os.stat(root)
    if stat.S_IFMT(status.st_mode) not in _KINDS:
        raise ValueError(f"{os.fspath(root)} is neither a file nor a folder")
    batch: list[proto.FileItem] = []
    cost = 0
    for item in _tree_items(os.fsencode(root), b"", status):
        if cost + item_cost(item) > MAX_DATA_BYTES:
            yield batch
            batch, cost = [], 0
        batch.append(item)
        cost += item_cost(item)
    yield batch


@contextmanager
def staged(destination: Path) -> Iterator[str]:
    """Gives a free path that only this user can reach, which becomes `destination` if all goes well."""
    target = os.path.abspath(destination)
    with tempfile.TemporaryDirectory(prefix=".forkd-", dir=os.path.dirname(target)) as folder:
        path = os.path.join(folder, "new")
        yield path
        os.replace(path, target)


class TreeWriter:
    """Writes a guest's tree to a path that does not exist yet.

    An entry must lie directly in a folder that this object has made, and nothing is ever replaced. So no path leads
    through a link, or out of the root.
    """

    def __init__(self, root: str) -> None:
        self._root = os.fsencode(root)
        self._folders: dict[bytes, proto.FileInfo] = {}
        self._files: set[bytes] = set()
        self._file: tuple[BinaryIO, proto.FileInfo] | None = None

    def add(self, item: proto.FileItem) -> None:
        if item.HasField("entry"):
            self.close()
            self._create(item.entry)
        elif self._file is None:
            raise GuestFailedError("the guest sent contents that belong to no file")
        else:
            self._file[0].write(item.contents)

    def close(self) -> None:
        if self._file is not None:
            (file, entry), self._file = self._file, None
            file.close()
            self._set_attributes(entry)

    def finish(self) -> None:
        self.close()
        if not os.path.lexists(self._root):
            raise GuestFailedError("the guest sent neither a file nor a folder")
        for entry in reversed(self._folders.values()):
            self._set_attributes(entry)

    def _local(self, path: bytes) -> bytes:
        return self._root + b"/" + path if path else self._root

    def _create(self, entry: proto.FileInfo) -> None:
        odd_name = any(name in (b"", b".", b"..") for name in entry.path.split(b"/"))
        misplaced = entry.path and (odd_name or os.path.dirname(entry.path) not in self._folders)
        path = self._local(entry.path)
        if misplaced or b"\0" in entry.path + entry.link_target or os.path.lexists(path):
            raise GuestFailedError(f"the guest sent an entry that has no place in the tree: {entry.path!r}")
        if entry.kind == proto.FileInfo.FOLDER:
            os.mkdir(path, 0o700)
            self._folders[entry.path] = entry
        elif entry.kind == proto.FileInfo.FILE:
            self._file = open(path, "xb"), entry  # noqa: SIM115 (its contents come in later calls)
            self._files.add(entry.path)
        elif entry.kind == proto.FileInfo.SYMLINK and entry.path:
            os.symlink(entry.link_target, path)
        elif entry.kind == proto.FileInfo.HARD_LINK:
            if entry.link_target not in self._files:
                raise GuestFailedError(f"the guest sent a hard link to no file of the tree: {entry.link_target!r}")
            os.link(self._local(entry.link_target), path)

    def _set_attributes(self, entry: proto.FileInfo) -> None:
        # To move a folder out of the staging one takes the right to write to it.
        movable = stat.S_IWUSR if entry.kind == proto.FileInfo.FOLDER and not entry.path else 0
        os.utime(self._local(entry.path), ns=(entry.modified_unix_ns, entry.modified_unix_ns))
        os.chmod(self._local(entry.path), entry.mode & 0o777 | movable)


def read_image(file: BinaryIO) -> Iterator[proto.VolumeData]:
    """Leaves out holes, and pieces that are all zero."""
    offset = 0
    while True:
        try:
            offset = os.lseek(file.fileno(), offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        length = min(MAX_VOLUME_DATA_BYTES, os.lseek(file.fileno(), offset, os.SEEK_HOLE) - offset)
        data = os.pread(file.fileno(), length, offset)
        if data.count(0) < len(data):
            yield proto.VolumeData(offset=offset, bytes=data)
        offset += length
