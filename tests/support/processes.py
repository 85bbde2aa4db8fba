"""Picks processes out of a list that may be out of date.

Any process can end between being listed and being asked. A zombie can also stay for good: Spark's
launch script at times leaves one under the JVM, which never reaps it.
"""

import contextlib
import signal
from pathlib import Path

import psutil

from tests.support.waiting import wait_until


def alive(processes, where=lambda process: True):
    """Those that meet the condition, without zombies and those that end while they are asked."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and where(process):
                found.append(process)
    return found


def named(processes, name):
    return alive(processes, lambda it: it.name() == name)


def running(processes, text):
    """Those whose command line has the text."""
    return alive(processes, lambda it: text in " ".join(it.cmdline()))


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_together(processes):
    """Kills them so that none sees another's death, and returns once their files are closed.

    A killed process keeps its locks and ports until its memory is freed and its last thread has
    ended. It may look like a zombie before that.
    """

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return True

    send(signal.SIGSTOP, processes)
    send(signal.SIGKILL, processes)
    wait_until(lambda: all(map(has_ended, processes)), "the killed processes to end")


def is_fork_of(process, parent):
    """A new program gets its stack at a random address, and a fork keeps its parent's."""

    def stack_start(it):
        return Path(f"/proc/{it.pid}/stat").read_text().rpartition(")")[2].split()[25]

    return stack_start(process) == stack_start(parent)
