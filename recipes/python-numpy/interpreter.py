"""Runs the code that `py` submits, one call at a time, in one namespace that starts with numpy as `np`."""

import contextlib
import fcntl
import importlib
import os
import random
import signal
import socket
import sys
import traceback
from pathlib import Path

np = importlib.import_module("numpy")
namespace: dict[str, object] = {"__name__": "__main__", "np": np, "numpy": np}


def reseed(*_: object) -> None:
    """The recipe's after-fork command leads here. A signal also reaches a branch whose code is running."""
    random.seed()
    np.random.seed()


def execute(source: bytes) -> int:
    """Returns the status that `python3 -c` would have."""
    try:
        # SIGIO means that the caller has gone, as after a timeout, and its code must not hold up the next call.
        signal.signal(signal.SIGIO, signal.default_int_handler)
        try:
            exec(compile(source, "<py>", "exec"), namespace)
        finally:
            signal.signal(signal.SIGIO, signal.SIG_IGN)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) % 256
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return 1
    return 0


def serve(connection: socket.socket) -> None:
    """The caller sends its code as a file, its folder and its standard streams, and gets a status back."""
    status = 1
    # The caller's streams may have no reader any more.
    with contextlib.suppress(OSError), contextlib.ExitStack() as undo:
        descriptors = socket.recv_fds(connection, 1, 5)[1]
        for descriptor in descriptors:
            undo.callback(os.close, descriptor)
        code, folder, *streams = descriptors
        os.fchdir(folder)
        for number, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
            own = os.dup(number)
            undo.callback(os.close, own)
            undo.callback(os.dup2, own, number)
            os.dup2(stream, number)
            # New objects, so that no buffer carries one caller's bytes to the next.
            undo.callback(setattr, sys, name, getattr(sys, name))
            setattr(sys, name, undo.enter_context(open(number, "w" if number else "r", 1, "utf-8", closefd=False)))
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
        status = execute(os.pread(code, os.fstat(code).st_size, 0))
    connection.send(bytes([status]))


def main() -> None:
    signal.signal(signal.SIGUSR1, reseed)
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    # As under `python3 -c`, modules are found in the caller's folder.
    sys.path[0] = ""
    Path("/run/py.pid").write_text(f"{os.getpid()}\n")
    with socket.create_server("/run/py.sock", family=socket.AF_UNIX) as listener:
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError, ValueError):
                serve(connection)


if __name__ == "__main__":
    main()
