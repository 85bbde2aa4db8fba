"""Owns a worker's node, and speaks for it to the job server, with a Spark task or without.

The keeper's end of the Spark tasks that hold a worker's slots.

Each connects, names its turn, and waits for one line: the text that it is to return.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import checkin, host, logs, processes, tls
from .folder import NodeFolder
from .owner import NodeProcess
from .ports import NoFreePort
from .processes import readable
from .ray_compat.installation import UnsupportedRay
from .ray_compat.raylet import has_queued_tasks
from .spec import NodeSpec

_WAITING_CONNECTIONS = 1024


class SlotTasks:
    def __init__(self, path: Path, first: socket.socket, turn: int) -> None:
        self.turn = turn
        self.has_lost_one = False  # in this turn
        self._needed = 1
        self._holding = [first]
        self._unnamed: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        path.chmod(0o600)
        self._listener.listen(_WAITING_CONNECTIONS)

    @property
    def are_all_here(self) -> bool:
        return len(self._holding) >= self._needed and not self.has_lost_one

    def sockets(self) -> list[socket.socket]:
        """`tend` has something to do when one of them is readable."""
        return [self._listener, *self._unnamed, *self._holding]

    def tend(self) -> None:
        while heard := readable(0, *self.sockets()):
            if (it := heard[0]) is self._listener:
                self._unnamed.append(it.accept()[0])
            elif it in self._unnamed:
                self._unnamed.remove(it)
                self._admit(it)
            else:  # a holder says nothing more, so it has died
                self._holding.remove(it)
                self.has_lost_one = True
                it.close()

    def begin_turn(self, turn: int) -> None:
        """The holders of an earlier one give their slots back."""
        if turn > self.turn:
            self.release("")
            self.turn, self.has_lost_one = turn, False

    def release(self, text: str) -> None:
        while self._holding:
            _send_off(self._holding.pop(), text)

    def _admit(self, holder: socket.socket) -> None:
        try:
            turn, needed = map(int, holder.recv(64).split())
        except (OSError, ValueError):
            turn, needed = -1, 0
        self.begin_turn(turn)
        if turn == self.turn:
            self._holding.append(holder)
            self._needed = needed
        else:
            _send_off(holder, "")


def _send_off(holder: socket.socket, text: str) -> None:
    with contextlib.suppress(OSError), holder:
        holder.sendall(text.encode() + b"\n")


_CALLS_FOR_A_CERTIFICATE = 30
_SECONDS_BETWEEN_LOOKS = 5.0
_SECONDS_BETWEEN_LOOKS_WHEN_PARKED = 0.5


def main() -> None:
    """As a process of its own. It has the first task's wake-up socket, and a line to that task."""
    processes.leave_group_and_terminal()
    given = json.load(sys.stdin)
    spec = NodeSpec(**given["spec"])
    folder = NodeFolder(spec.folder)
    folder.hold()
    wakeup, first = (socket.socket(fileno=it) for it in given["sockets"])
    holders = SlotTasks(folder.slot_socket, first, spec.turn)
    keeper = NodeAgent(spec, checkin.Caller(spec, wakeup, given["was_ever_woken"]), holders)
    text = ""
    with contextlib.suppress(checkin.OwnerGone):
        text = checkin.report_exit(spec, keeper.run(os.environ, folder))
    holders.tend()
    holders.release(text)
    os._exit(0)  # at once, since it has said that nothing is left


class NodeAgent:
    def __init__(
        self, spec: NodeSpec, caller: checkin.Caller, holders: SlotTasks | None = None
    ) -> None:
        """Without `holders` it runs in the task, and the node ends with that."""
        self._spec = spec
        self._caller = caller
        self._holders = holders
        self._parked_at: float | None = None

    def run(self, inherited: Mapping[str, str], folder: NodeFolder | None = None) -> dict[str, Any]:
        """Returns how the node ended, when nothing of it is left."""
        try:
            with contextlib.closing(NodeProcess(self._spec, folder)) as node:
                if problem := self._spec.has_tls and self._get_certificate(node.folder):
                    return {"cause": "launch failed", "detail": problem}
                node.start(inherited)
                self._attend(node)
        except OSError as error:
            return {"cause": "launch failed", "detail": host.folder_problem(error)}
        except (UnsupportedRay, NoFreePort) as error:
            return {"cause": "launch failed", "detail": str(error)}
        return node.ended or {"cause": None}

    def _get_certificate(self, folder: NodeFolder) -> str | None:
        """Only now is the address known that it must name. Returns a problem."""
        own = self._spec.users_tls_files
        call = {
            "names": tls.own_names(self._spec.ip),
            "own": Path(own[tls.CERTIFICATE]).read_text("utf-8", "replace") if own else None,
        }
        for _ in range(_CALLS_FOR_A_CERTIFICATE):
            if reply := checkin.post(self._spec, "certificate", **call):
                tls.link(folder, own)
                tls.write(folder, reply["files"])
                return reply["problem"] and str(reply["problem"])
            time.sleep(1)
        return "The job server did not answer its calls for a certificate."

    def _attend(self, node: NodeProcess) -> None:
        send_logs = False
        while not node.ended:
            slots, spilled = self._news_of_slots(node), node.spilled()
            reply = self._caller.check_in(
                ray_node_id=node.ready and node.ready["ray_node_id"],
                problems=node.problems,
                **slots,
                **spilled,
                log_tail=logs.summary(node.folder) if send_logs else None,
            )
            if reply["action"] == "stop":
                node.ask_to_stop(at_once=reply["at_once"])
                return
            if self._holders and reply["action"] == "run":
                self._holders.begin_turn(reply["epoch"])
                self._parked_at = (self._parked_at or time.time()) if reply["parked"] else None
                if slots["epoch"] < reply["epoch"]:  # the server knows that the turn has just begun
                    slots |= {"epoch": reply["epoch"], "has_slots": False, "lost_slot": False}
            if not (send_logs := reply.get("send_logs", False)):
                self._rest(node, reply, slots, spilled)

    def _rest(
        self,
        node: NodeProcess,
        reply: dict[str, Any],
        slots: dict[str, Any],
        spilled: dict[str, Any],
    ) -> None:
        """Until there is news beside `slots` and `spilled`, or it is time to check in anyway."""
        soonest = reply["interval"]
        latest = max(soonest, reply.get("idle_interval", 0) if self._caller.was_ever_woken else 0)
        began = looked_at = time.monotonic()
        while (left := began + latest - time.monotonic()) > 0:
            step = _SECONDS_BETWEEN_LOOKS_WHEN_PARKED if self._parked_at else _SECONDS_BETWEEN_LOOKS
            sockets = self._holders.sockets() if self._holders else []
            readable(min(left, step), node, self._caller, *sockets)
            if node.wait(0, self._caller) or self._news_of_slots(node) != slots:
                return
            if (now := time.monotonic()) - looked_at >= _SECONDS_BETWEEN_LOOKS:
                looked_at = now
                if now - began >= soonest and node.spilled() != spilled:
                    return
                # A large cluster's check-ins are too far apart to notice a dead driver by.
                if node.ready:
                    checkin.check_head(self._spec)

    def _news_of_slots(self, node: NodeProcess) -> dict[str, Any]:
        if (holders := self._holders) is None:
            return {"epoch": self._spec.turn}
        holders.tend()
        since = self._parked_at
        return {
            "epoch": holders.turn,
            "slot_socket": str(node.folder.slot_socket),
            "has_slots": holders.are_all_here,
            "lost_slot": holders.has_lost_one,
            "has_queue": since is not None and has_queued_tasks(node.folder.ray_logs, since),
        }
