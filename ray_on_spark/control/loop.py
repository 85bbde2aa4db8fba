"""One pass of the control loop: observe, decide, act and report.

A pass waits for neither Spark nor Ray, so a slow engine delays no deadline.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ray_on_spark_server.nodes import Cause, Node
from ray_on_spark_server.registry.bounds import Refused
from ray_on_spark_server.registry.registry import Registry

from . import actions, timings
from .actions import Action
from .policies import decide
from .policies.failures import SCALED_DOWN
from .ray_client import Head, RayReader
from .spark_client import SparkReader
from .state import ClusterState, GroupBounds, Memory, Phase, Settings

_log = logging.getLogger("ray_on_spark")


class Observer:
    """Builds a `ClusterState` from the registry and the readers' latest views, without waiting.

    Any thread may ask for one. Only the loop sets `memory`.
    """

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        head: Head,
        ray: RayReader,
        spark: SparkReader,
        clock: Callable[[], float],
    ) -> None:
        self.memory = Memory(published={}, awake_since=clock())
        self._phases = {Phase.ASSEMBLING}
        self._settings = settings
        self._registry = registry
        self._head = head
        self._ray = ray
        self._spark = spark
        self._clock = clock

    def enter_phase(self, phase: Phase) -> None:
        """A call for an earlier phase than the present one changes nothing."""
        self._phases.add(phase)

    def cluster_state(self) -> ClusterState:
        ray, spark, head = self._ray.view, self._spark.view, self._head.view()
        registry, phase = self._registry.snapshot(), max(self._phases)
        changes = registry.changed_settings
        return ClusterState(
            self._clock(),
            phase,
            dataclasses.replace(self._settings, **changes) if changes else self._settings,
            registry,
            ray,
            spark,
            head,
            self.memory,
            timings.current(),
        )


class Jobs(Protocol):
    """Runs the nodes' Spark jobs. Neither call waits."""

    def submit(self, node: Node) -> None: ...

    def cancel(self, node: Node) -> None: ...


@dataclass
class Loop:
    """Runs the policies and carries out their actions. None of its callbacks may wait."""

    observer: Observer
    registry: Registry
    ray: RayReader
    spark: SparkReader
    jobs: Jobs
    publish: Callable[[GroupBounds], None]
    record_event: Callable[[str, str], None]  # an event's kind and message
    report: Callable[[ClusterState], None]
    close_cluster: Callable[[str, bool], None]  # why, and whether it failed
    _last_pass: float = field(default=float("inf"), init=False)
    _cannot_publish: bool = field(default=False, init=False)

    def step(self) -> None:
        """A policy or action that fails stops no other. The first error is raised at the end."""
        errors: list[Exception] = []

        @contextlib.contextmanager
        def guard() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                errors.append(error)

        cluster = self._observe()
        decided = decide(cluster, guard)
        started = cluster.memory.timers
        kept = ((it.timer, it.subject) for it in decided if isinstance(it, actions.KeepTimer))
        self._remember(timers={it: started.get(it, cluster.now) for it in kept})
        watches = (it.seconds for it in decided if isinstance(it, actions.WatchRay))
        self.ray.watch(min(watches, default=float("inf")))
        backlogs = (it for it in decided if isinstance(it, actions.KeepBacklog))
        with guard():
            self.spark.keep_backlog({it.shape: it.tasks for it in backlogs})
        ranks = (it.ranks for it in decided if isinstance(it, actions.PutFirst))
        self.spark.put_first(next(ranks, {}))
        extra_cores: Counter[str] = Counter()
        for added in (it for it in decided if isinstance(it, actions.AddCores)):
            extra_cores[added.executor_id] += added.cores
        self.registry.note_extra_cores(extra_cores)
        self.spark.keep_extra_cores(extra_cores)
        for action in decided:
            with guard():
                self._act(action)
        with guard():
            self.ray.send_cordon_changes()
        self.report(cluster)
        if errors:
            raise errors[0]

    def _observe(self) -> ClusterState:
        """If this process was suspended, it heard no node meanwhile, so all deadlines restart."""
        cluster = self.observer.cluster_state()
        if cluster.now - self._last_pass > cluster.timings.suspension_gap:
            self._remember(awake_since=cluster.now)
            cluster = self.observer.cluster_state()
        self._last_pass = cluster.now
        return cluster

    def _act(self, action: Action) -> None:
        registry = self.registry
        match action:
            case (
                actions.KeepTimer()
                | actions.WatchRay()
                | actions.KeepBacklog()
                | actions.AddCores()
                | actions.PutFirst()
            ):
                pass  # `step` handles these together, since their absence means something too
            case actions.Hold(node, why):
                registry.hold(node.node_id, why)
            case actions.Submit(node, claim):
                if queued := registry.queue(node.node_id, claim):
                    self.jobs.submit(queued)
            case actions.Leave(node, reason):
                registry.leave(node.node_id, reason)
            case actions.Stay(node, is_kept):
                registry.stay(node.node_id, is_kept)
            case actions.Park(node, reason):
                registry.park(node.node_id, reason)
            case actions.Open(node, opening):
                registry.open(node.node_id, opening)
            case actions.WatchCpu(node, is_watched):
                registry.watch_cpu(node.node_id, is_watched)
            case actions.Reclaim(node, claim):
                if returning := registry.reclaim(node.node_id, claim):
                    self.jobs.submit(returning)
            case actions.Withdraw(node, problem, pause):
                registry.withdraw(node.node_id, problem, pause)
            case actions.Drain(node, cause, only_if_idle):
                if registry.drain(node.node_id, cause, only_if_idle):
                    why = SCALED_DOWN if cause is Cause.ASKED_FOR else cause.value
                    self.ray.drain(node, only_if_idle, why)
            case actions.Replace(node):
                with contextlib.suppress(Refused):  # the autoscaler was first
                    registry.create(node.group, 1, f"in place of {node.node_id}")
            case actions.Stop(node, ending):
                registry.stop(node.node_id, ending)
            case actions.ExplainRemoval(node, ending):
                registry.explain(node.node_id, ending)
            case actions.ConcludeDiagnosis(node, ending):
                registry.conclude_diagnosis(node.node_id, ending)
            case actions.CancelJob(node):
                registry.note_job_cancelled(node.node_id)
                self.jobs.cancel(node)
            case actions.Abandon(node):
                if node.has_job:
                    _log.warning("Spark has not ended the job group %s.", node.spark_job_group_id)
                registry.abandon(node.node_id)
            case actions.ResizesApplied(count):
                registry.resizes_applied(count)
            case actions.PublishBounds(bounds):
                self._publish(bounds)
            case actions.ReleaseUnusedExecutors(but):
                self.spark.release_unused_executors(but)
            case actions.AskAboutExecutors():
                self.spark.ask_about_executors()
            case actions.ReadRayNow():
                self.ray.read_now()
            case actions.AskRayAboutDeath(node):
                self.ray.ask_about_death(node)
            case actions.AskSparkAboutTask(node):
                self.spark.ask_about_task(node)
            case actions.AskAboutUserActivity():
                self.spark.ask_about_user_activity()
            case actions.RecordEvent(kind, message):
                self.record_event(kind, message)
            case actions.CloseCluster(why, failed):
                self.observer.enter_phase(Phase.CLOSING)
                self.close_cluster(why, failed)

    def _publish(self, bounds: GroupBounds) -> None:
        try:
            self.publish(bounds)
        except OSError as error:  # the next pass tries again
            if not self._cannot_publish:
                self.record_event(
                    "degraded", f"Ray's autoscaler cannot be given its bounds: {error}."
                )
            self._cannot_publish = True
        else:
            self._cannot_publish = False
            self._remember(published=bounds)

    def _remember(self, **changes: Any) -> None:
        self.observer.memory = dataclasses.replace(self.observer.memory, **changes)
