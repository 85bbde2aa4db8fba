"""Spark: slots on executors, a FIFO or FAIR queue, and four tries for each task."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from ray_on_spark_server.nodes import Cause, Claim, Ending
from ray_on_spark_server.registry.snapshot import Waits
from ray_on_spark_server.spark.errors import read_spark_error
from ray_on_spark_server.spark.jobs import Executor as ExecutorFacts
from ray_on_spark_server.spark.jobs import SparkLoad
from ray_on_spark_server.spark.launcher import read_job_result
from tests.simulation.timeline import Outage
from tests.simulation.worker import Task

FIRST_POOL = "below its minimum share"
_TRIES = 4
_SECONDS_OF_LOCALITY = 3
_SECONDS_OF_GRACE = 30
_SECONDS_FOR_A_NEW_EXECUTOR = 5


@dataclass(eq=False)
class Job:
    node_id: str | None  # None: one of the user's
    unfinished: int
    seconds: float = 0.0
    claim: Claim = field(default_factory=Claim)
    epoch: int = 0
    is_return: bool = False
    rank: int = 0
    queued_at: float = 0.0
    text: str = ""
    errors: dict = field(default_factory=dict)  # by task id
    pool: str = "default"
    is_barrier: bool = False
    waits_for: str | None = None  # each task waits for a Ray task on a worker of that group
    says_so: bool = False  # as the tasks of a transfer do


@dataclass(eq=False)
class Executor:
    slots: int
    name: tuple
    tasks: list = field(default_factory=list)
    is_lost: bool = False
    is_leaving: bool = False
    extra: int = 0

    @property
    def room(self):
        return 0 if self.is_lost or self.is_leaving else self.slots + self.extra - len(self.tasks)


class Spark:
    POOL_OF_WORKERS = FIRST_POOL

    def __init__(self, world, setup):
        executors, slots_each = setup.executors, setup.slots_each
        self._is_fair, self._can_add_cores = setup.is_fair, setup.can_add_cores
        self._waiting_for_ray = []  # a job for each such task
        self.pause = Outage(world.timeline)
        self._names = (("host", str(it)) for it in itertools.count())
        self.hosts = [Executor(slots_each, next(self._names)) for _ in range(executors)]
        self.on_stage_event = lambda: None  # called when a stage begins or ends
        self.jobs = {}  # of workers, by node id
        self.cancelling = set()
        self.tasks = {}  # every one that a worker's job ever had, by id
        self.user_waited_at = float("-inf")
        self._world = world
        self._queue = []
        self._users_jobs = []
        self._ids = itertools.count(1)

    # As the launcher offers it

    def submit(self, node):
        self._world.invariants.note_submission(node.node_id)
        self.cancelling.discard(node.node_id)
        facts = {
            "claim": node.job.claim,
            "epoch": node.epoch,
            "is_return": bool(node.sharing.socket),
            "pool": self.POOL_OF_WORKERS,
        }
        self.jobs[node.node_id] = job = Job(node.node_id, node.job.claim.tasks, **facts)
        self._later(lambda: self._enqueue(job, job.unfinished))

    def cancel(self, node):
        self.cancelling.add(node.node_id)
        job = self.jobs.get(node.node_id)
        self._later(lambda: self.jobs.get(node.node_id) is job and self.cancel_job(node.node_id))

    # As its reader sees it

    def is_stopped(self):
        self._world.invariants.require_reader("Spark")
        return False

    def load(self):
        self._world.invariants.require_reader("Spark")
        waiting = self.users_waiting_tasks()
        barriers = Counter(job for job in self._queue if job.is_barrier)
        if waiting:
            self.user_waited_at = self._world.timeline.now
        return SparkLoad(
            sum(it.slots for it in self.hosts if not it.is_leaving),
            self.users_tasks(),
            waiting,
            bool(self._users_jobs),
            leaving_executors=frozenset(it.name[1] for it in self.hosts if it.is_leaving),
            executor_ids=frozenset(it.name[1] for it in self.hosts),
            barrier_tasks=max(barriers.values(), default=0),
            can_add_cores=self._can_add_cores,
            extra_cores_in_use={
                it.name[1]: n for it in self.hosts if (n := len(it.tasks) - it.slots) > 0
            },
        )

    def keep_extra_cores(self, wanted):
        self._world.invariants.require_reader("Spark")
        for executor in self.hosts:
            executor.extra = wanted.get(executor.name[1], 0)
        self._schedule()

    def task_failure(self, group_id, task_id):
        self._world.invariants.require_reader("Spark")
        error = self.tasks[task_id].job.errors.get(task_id)
        return error and read_spark_error(error, otherwise=Cause.TASK_KILLED)

    def executor_loss(self, executor_id):
        is_there = any(it.name[1] == executor_id for it in self.hosts)
        return None if is_there else Ending(Cause.EXECUTOR_LOST)

    def executors(self):
        return [ExecutorFacts("host", it.slots, it.name[1]) for it in self.hosts]

    def put_first(self, ranks):
        self._world.invariants.require_reader("Spark")
        jobs = {group: self.jobs.get(group.removeprefix("ray-on-spark-id-")) for group in ranks}
        found = {group: job for group, job in jobs.items() if job and job.queued_at}
        for group, job in found.items():
            job.rank = ranks[group]
        return frozenset(group for group, job in found.items() if job in self._queue)

    # What happens in it

    def run_users_job(self, tasks, seconds, **facts):
        self._users_jobs.append(job := Job(None, tasks, seconds, **facts))
        self._enqueue(job, tasks)

    def cancel_users_jobs(self):
        for job in list(self._users_jobs):
            self._drop(job)

    def cancel_all_jobs(self):
        self.cancel_users_jobs()
        for job in list(self.jobs.values()):
            agent = self._world.agents.get(job.node_id)
            if not (agent and self._world.registry.find(job.node_id).sharing.socket):
                self._world.invariants.happened(job.node_id, Cause.CANCELLED, Cause.TASK_KILLED)
            self._end(job, error="Job 1 cancelled as part of cancellation of all jobs")

    def cancel_job(self, node_id):
        if job := self.jobs.get(node_id):
            self._end(job, error="Job 1 cancelled")

    def lose_executor(self, executor, whole, noticed_after):
        """With `whole`, its tasks' processes go with it, as on a machine that is taken away."""
        if executor.is_lost:
            return
        executor.is_lost = True
        for agent in self._world.agents.values():
            if agent.executor is executor:
                agent.die(Cause.EXECUTOR_LOST, with_its_node=whole)
        for task in executor.tasks:
            if isinstance(task, Task):
                task.die(Cause.EXECUTOR_LOST)

        def notice():
            self.hosts.remove(executor)
            for task in list(executor.tasks):
                if isinstance(task, Task):
                    self.task_failed(task, "ExecutorLostFailure")
                elif task in self._users_jobs:
                    self._enqueue(task, 1)
            self._later(replace, _SECONDS_FOR_A_NEW_EXECUTOR)

        def replace():
            self.hosts.append(Executor(executor.slots, next(self._names)))
            self._schedule()

        self._later(notice, noticed_after)

    def decommission(self, executor):
        """It gets no more tasks, and exits once it has none or its grace is over."""
        executor.is_leaving, deadline = True, self._world.timeline.now + _SECONDS_OF_GRACE

        def check():
            if executor.tasks and self._world.timeline.now < deadline:
                self._later(check, 1)
            else:
                self.lose_executor(executor, whole=True, noticed_after=1)

        self._later(check, 1)

    def kill_task(self, task):
        task.die(Cause.TASK_KILLED)
        self._later(lambda: self.task_failed(task, "Python worker exited unexpectedly"))

    def task_failed(self, task, error):
        job = task.job
        if self._free(task) and self.jobs.get(job.node_id) is job:
            job.errors[task.task_id] = error
            if len(job.errors) >= _TRIES:
                self._end(job, error)
            else:
                self._enqueue(job, 1)

    def task_returned(self, task, text):
        def finish():
            if not task.executor.is_lost and self._free(task):
                task.job.unfinished -= 1
                task.job.text = text or task.job.text
                if not task.job.unfinished:
                    self._end(task.job)
                self._schedule()

        self._later(finish)

    def users_tasks(self):
        return sum(isinstance(it, Job) for executor in self.hosts for it in executor.tasks)

    def users_waiting_tasks(self):
        return sum(job.node_id is None for job in self._queue)

    def tasks_waiting_for_ray(self):
        return len(self._waiting_for_ray)

    def has_users_jobs(self):
        return bool(self._users_jobs)

    def free_slots(self):
        return sum(it.slots - len(it.tasks) for it in self.hosts)

    def _later(self, action, seconds=0.05):
        self._world.timeline.after(seconds, action, self.pause)

    def _enqueue(self, job, tasks):
        if job.node_id is None or self.jobs.get(job.node_id) is job:
            job.queued_at = self._world.timeline.now or 1e-9
            self._queue += [job] * tasks
            self._schedule()
            self.on_stage_event()
            if job.claim.executor:
                self._later(self._schedule, _SECONDS_OF_LOCALITY + 0.01)

    def _schedule(self):
        for executor in self.hosts:
            while executor.room > 0 and (job := self._next_for(executor)):
                # A barrier stage starts all its tasks at once, wherever there is room.
                for _ in range(self._queue.count(job) if job.is_barrier else 1):
                    self._queue.remove(job)
                    self._start(job, next(it for it in (executor, *self.hosts) if it.room > 0))

    def _next_for(self, executor):
        """Under FAIR, the pool with the fewest running tasks goes first. Ranks count within it."""
        running = Counter(getattr(it, "job", it).pool for host in self.hosts for it in host.tasks)
        room = sum(max(0, it.room) for it in self.hosts)

        def place(job):
            is_behind = self._is_fair and job.pool != FIRST_POOL
            return (running[job.pool], job.pool) if is_behind else (-1, ""), job.rank

        def fits(job):
            return not job.is_barrier or self._queue.count(job) <= room

        jobs = (it for it in dict.fromkeys(self._queue) if self._may_run(it, executor) and fits(it))
        return min(jobs, key=place, default=None)

    def _may_run(self, job, executor):
        """A job that was put first waits for its executor, if that is still there."""
        wanted = job.claim.executor
        if wanted in (None, executor.name) or all(it.name != wanted for it in self.hosts):
            return True
        return not job.rank and self._world.timeline.now - job.queued_at > _SECONDS_OF_LOCALITY

    def _start(self, job, executor):
        if job.node_id:
            task = Task(self._world, job, executor, str(next(self._ids)))
            self.tasks[task.task_id] = task
            executor.tasks.append(task)
            return

        def finish():
            if job in executor.tasks and not executor.is_lost:
                executor.tasks.remove(job)
                job.unfinished -= 1
                if not job.unfinished:
                    self._users_jobs.remove(job)
                    self.on_stage_event()
                self._schedule()

        def go_on():
            if job in self._waiting_for_ray:
                self._waiting_for_ray.remove(job)
                self._record_waits()
            self._later(finish, job.seconds)

        executor.tasks.append(job)
        if job.waits_for:
            self._waiting_for_ray.append(job)
            self._record_waits()
            self._world.ray.call(job.waits_for, go_on)
        else:
            go_on()

    def _record_waits(self):
        def record():
            count = sum(it.says_so for it in self._waiting_for_ray)
            self._world.registry.record_waits(Waits(spark_tasks=count))

        self._world.timeline.after(0.2, record, self._world.frozen_driver)

    def _free(self, task):
        if held := task in task.executor.tasks:
            task.executor.tasks.remove(task)
        return held

    def _drop(self, job):
        self._queue = [it for it in self._queue if it is not job]
        self._users_jobs = [it for it in self._users_jobs if it is not job]
        if job in self._waiting_for_ray:
            self._waiting_for_ray = [it for it in self._waiting_for_ray if it is not job]
            self._record_waits()
        for task in [it for executor in self.hosts for it in executor.tasks]:
            if isinstance(task, Task) and task.job is job and self._free(task):
                task.die(None)
        for executor in self.hosts:
            executor.tasks[:] = [it for it in executor.tasks if it is not job]
        self._schedule()
        self.on_stage_event()

    def _end(self, job, error=None):
        world = self._world
        del self.jobs[job.node_id]
        self._drop(job)

        def tell_driver():
            if error:
                ending = read_spark_error(error, otherwise=Cause.LAUNCH_FAILED)
            else:
                ending = read_job_result(world.registry, job.text)
            world.registry.job_ended(job.node_id, ending)

        world.timeline.after(0.01, tell_driver, world.frozen_driver)
