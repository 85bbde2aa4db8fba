"""Prompts a task to check in now. The datagram is empty: losing or forging one changes nothing."""

from __future__ import annotations

import contextlib
import socket

from ..nodes import WakeupAddress


def wake_task(address: WakeupAddress) -> None:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(b"", address)
