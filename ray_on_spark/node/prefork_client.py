"""Gives a command to a preforked process (`prefork.py`). As a script, it stands in for it.

    python -S prefork_client.py SOCKET COMMAND...

The raylet starts its agents itself, exits when one of them does, and kills them when it leaves. So
it starts this script, which passes the command on. When either it or the agent ends, both do.
"""

from __future__ import annotations

import marshal
import os
import socket
import sys


def send(channel: socket.socket, command: list[str], env: dict[str, str], files: list[int]) -> None:
    """`files` become the command's stdin, stdout and stderr.

    A fourth is the reading end of a pipe. The command is killed when that pipe closes.
    """
    socket.send_fds(channel, [b"\0"], files)
    channel.sendall(marshal.dumps((command, env)))
    channel.shutdown(socket.SHUT_WR)


def main() -> None:
    path, *command = sys.argv[1:]
    channel = socket.socket(socket.AF_UNIX)
    try:
        channel.connect(path)
        read_end, write_end = os.pipe()
        send(channel, command, dict(os.environ), [0, 1, 2, read_end])
    except OSError:  # nothing waits there, so the agent starts in the ordinary way
        os.execvp(command[0], command)
    os.set_inheritable(write_end, True)
    # The agent sends nothing, so reading ends when it exits. `cat` waits in far less memory.
    os.dup2(channel.fileno(), 0)
    try:
        os.execvp("cat", ["cat"])
    except OSError:
        os.read(0, 1)


if __name__ == "__main__":
    main()
