#!/usr/bin/python3 -IS
"""py [CODE]: runs CODE, or else standard input, in the interpreter that has numpy loaded."""

import os
import socket
import sys


def main() -> int | str:
    if len(sys.argv) > 2:
        return "usage: py [CODE]"
    with open(os.memfd_create("code"), "wb") as code, socket.socket(socket.AF_UNIX) as connection:
        code.write(os.fsencode(sys.argv[1]) if len(sys.argv) == 2 else sys.stdin.buffer.read())
        code.flush()
        try:
            connection.connect("/run/py.sock")
        except OSError as error:
            return f"py: cannot reach the interpreter: {error.strerror}"
        socket.send_fds(connection, [b"."], [code.fileno(), os.open(".", os.O_PATH), 0, 1, 2])
        status = connection.recv(1)
    return status[0] if status else "py: the interpreter has ended"


if __name__ == "__main__":
    sys.exit(main())
