"""What a guest sends cannot make `download` write elsewhere. A mock daemon sends the trees."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import forkd
from forkd import proto


def entry(path, kind="FILE", **fields):
    return proto.FileItem(entry=proto.FileInfo(path=path, kind=kind, **{"mode": 0o755, **fields}))


def download(folder, items):
    def serve(replies):
        with listener.accept()[0] as peer:
            peer.recv(1000)
            for reply in replies:
                peer.sendall(reply.ByteSize().to_bytes(4, "big") + reply.SerializeToString())

    replies = [proto.Reply(id=1, file_items={"items": items}), proto.Reply(id=1, last=True, done={})]
    with socket.create_server(str(folder / "s"), family=socket.AF_UNIX) as listener, ThreadPoolExecutor() as threads:
        threads.submit(serve, replies)
        with forkd.Client(folder / "s") as client:
            forkd.Files(client._session, "id").download("/out", folder / "copy")


ROOT, CONTENTS = entry(b"", "FOLDER"), proto.FileItem(contents=b"overwritten")
TREES = {
    "dots": lambda outside: [ROOT, entry(b"../../outside/canary"), CONTENTS],
    "absolute": lambda outside: [ROOT, entry(outside + b"/new"), CONTENTS],
    "through a link": lambda outside: [ROOT, entry(b"a", "SYMLINK", link_target=outside), entry(b"a/new")],
    "onto a link": lambda outside: [ROOT, entry(b"a", "SYMLINK", link_target=outside + b"/canary"), entry(b"a")],
    "a link as the root": lambda outside: [entry(b"", "SYMLINK", link_target=outside)],
    "a hard link": lambda outside: [ROOT, entry(b"a", "HARD_LINK", link_target=b"../../outside/canary"), CONTENTS],
    "a NUL": lambda outside: [ROOT, entry(b"a\0b")],
    "stray contents": lambda outside: [ROOT, CONTENTS],
    "nothing": lambda outside: [],
}


@pytest.mark.parametrize("tree", TREES)
def test_a_malformed_tree_leaves_nothing(tmp_path, tree):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "canary").write_text("intact")
    with pytest.raises(forkd.GuestFailedError):
        download(tmp_path, TREES[tree](bytes(outside)))
    assert sorted(os.listdir(tmp_path)) == ["outside", "s"]
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("canary", "intact")]


def test_set_id_bits_are_dropped(tmp_path):
    download(tmp_path, [ROOT, entry(b"a", mode=0o6755), CONTENTS])
    assert (tmp_path / "copy/a").stat().st_mode & 0o7777 == 0o755
