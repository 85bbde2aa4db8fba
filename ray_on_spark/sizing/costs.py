"""The memory that processes take, beyond what Ray offers to tasks and objects.

The figures were measured with Ray 2.61, Spark 4.3 and Python 3.11, and rounded up. The platform
tests check them against real containers.
"""

from __future__ import annotations

import operator
from dataclasses import astuple, dataclass
from typing import Literal

from ..config.units import MIB
from ..node.ray_compat.installation import is_tested
from .container import Container

Measure = Literal["once", "summed", "mapped"]

_STACK = 8 * MIB
_CORES_WHEN_MEASURED = 2
_MOST_THREADS_FOR_CORES = 32
_JVM_SHARE = 0.1  # Spark's own allowance for what a JVM has beside its heap


@dataclass(frozen=True)
class Cost:
    """Memory in bytes, in each of the three ways that a cluster manager may count it."""

    once: float = 0  # each page once, without file caches, as a cgroup counts
    summed: float = 0  # RSS, added up over processes
    mapped: float = 0  # address space
    processes: float = 0  # how many are Ray's, which start more threads on a host with more cores

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(operator.add, astuple(self), astuple(other)))

    def __mul__(self, times: float) -> Cost:
        return Cost(*(it * times for it in astuple(self)))

    def counted(self, measure: Measure, host_cores: int) -> float:
        if measure != "mapped":
            return float(getattr(self, measure))
        threads = max(0, min(host_cores, _MOST_THREADS_FOR_CORES) - _CORES_WHEN_MEASURED)
        return self.mapped + self.processes * threads * _STACK


def _mib(once: int, summed: int, mapped: int, processes: int = 0) -> Cost:
    return Cost(once * MIB, summed * MIB, mapped * MIB, processes)


# A worker's Spark task, node agent, supervisor, log monitor, raylet and Ray's two agents.
_NODE = _mib(280, 472, 1750, processes=4)
_HEAD = _mib(300, 705, 2400, processes=9)  # with the process that reports usage
_DASHBOARD = _mib(260, 980, 3500, processes=9)  # it starts on first use, and must fit then
# On a release of Ray that is not tested, each service imports Ray for itself.
_NODES_IMPORTS, _HEADS_IMPORTS = _mib(60, 30, 0), _mib(160, 115, 0)
_PYTHON_WORKER = _mib(125, 195, 700, processes=1)  # with what Ray Data imports
_BARE_WORKER = _mib(45, 80, 285, processes=1)  # it spills, restores, or fills in for a waiting task
_TRANSFER = _mib(65, 135, 555, processes=1)  # the task that receives or sends blocks
_DRIVERS_PYTHON = _mib(160, 260, 2200, processes=1)
_SPARKS_DAEMONS = _mib(64, 92, 100)
# The Python process of the sizing task, which a worker's task of another shape does not reuse.
_PROBE = _mib(86, 112, 125)
_ARROW_TASK = _mib(85, 132, 420)  # Spark keeps its process for a minute after the task


def spill_workers(cpus: int) -> int:
    """How many processes may spill a node's objects; as many may restore. Ray's default is 4."""
    return min(4, 1 + cpus // 8)


def jvm_cost(container: Container, is_heap_full: bool) -> Cost:
    least = (300 if container.role == "executor" else 384) * MIB
    used = container.jvm + max(least, container.jvm * _JVM_SHARE) if is_heap_full else least
    mapped = container.jvm_mapped + 64 * MIB if container.jvm_mapped else container.jvm + 7 * least
    return Cost(used, used, mapped)


def spark_python_cost(container: Container, cores: int) -> Cost:
    if container.role == "driver":
        return _DRIVERS_PYTHON
    return _SPARKS_DAEMONS + _PROBE * (cores > 1) + _ARROW_TASK * cores


def idle_node_cost(is_head: bool, has_dashboard: bool) -> Cost:
    imports = (_HEADS_IMPORTS if is_head else _NODES_IMPORTS) * (not is_tested())
    return imports + (_HEAD + _DASHBOARD * has_dashboard if is_head else _NODE)


def working_node_cost(is_head: bool, cpus: int) -> Cost:
    """The further processes that a node starts when it runs tasks and transfers."""
    actors = _PYTHON_WORKER * 2 if is_head else _TRANSFER  # Ray Data keeps two on the head
    return _PYTHON_WORKER * cpus + _BARE_WORKER * _bare_workers(cpus) + actors


def copies_of_store(measure: Measure, is_head: bool, cpus: int) -> float:
    """How many times a node's object store counts against the container's limit."""
    if measure == "mapped":  # each Python process maps it once, and the raylet three times
        return 3 + cpus + _bare_workers(cpus) + (3 if is_head else 1)
    if measure == "summed":  # by the raylet, the driver, and workers yet to release its pages
        return 1.5 + is_head
    return 1


def _bare_workers(cpus: int) -> int:
    return 2 * spill_workers(cpus) + cpus
