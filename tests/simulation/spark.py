"""Spark: slots on executors, one queue, and four tries for each task."""

import itertools
from dataclasses import dataclass, field

from ray_on_spark_server.jobs import SparkLoad
from ray_on_spark_server.launcher import read_job_result
from ray_on_spark_server.nodes import Cause
from ray_on_spark_server.spark_errors import read_spark_error
from tests.simulation.timeline import Outage
from tests.simulation.worker import Task

_TRIES = 4
_SECONDS_FOR_A_NEW_EXECUTOR = 5


@dataclass(eq=False)
class Job:
    node_id: str | None  # None: one of the user's
    unfinished: int
    seconds: float = 0.0
    text: str = ""
    errors: dict = field(default_factory=dict)  # by task id


@dataclass(eq=False)
class Executor:
    slots: int
    tasks: list = field(default_factory=list)
    is_lost: bool = False


class Spark:
    def __init__(self, world, executors, slots_each):
        self.pause = Outage(world.timeline)
        self.executors = [Executor(slots_each) for _ in range(executors)]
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
        tasks = self._world.plan.groups[node.group].tasks
        self.jobs[node.node_id] = job = Job(node.node_id, tasks)
        self._later(lambda: self._enqueue(job, tasks))

    def cancel(self, node):
        self.cancelling.add(node.node_id)
        self._later(lambda: self.cancel_job(node.node_id))

    # As its reader sees it

    def is_stopped(self):
        self._world.invariants.require_reader("Spark")
        return False

    def load(self):
        self._world.invariants.require_reader("Spark")
        running = sum(isinstance(it, Job) for executor in self.executors for it in executor.tasks)
        waiting = sum(job.node_id is None for job in self._queue)
        if waiting:
            self.user_waited_at = self._world.timeline.now
        slots = sum(it.slots for it in self.executors)
        return SparkLoad(slots, running, waiting, bool(self._users_jobs))

    def task_failure(self, group_id, task_id):
        self._world.invariants.require_reader("Spark")
        error = self.tasks[task_id].job.errors.get(task_id)
        return error and read_spark_error(error, otherwise=Cause.TASK_KILLED)

    # What happens in it

    def run_users_job(self, tasks, seconds):
        self._users_jobs.append(job := Job(None, tasks, seconds))
        self._enqueue(job, tasks)

    def cancel_users_jobs(self):
        for job in list(self._users_jobs):
            self._drop(job)

    def cancel_job(self, node_id):
        if job := self.jobs.get(node_id):
            self._end(job, error="Job 1 cancelled")

    def lose_executor(self, executor, whole, noticed_after):
        """With `whole`, its tasks' processes go with it, as on a machine that is taken away."""
        if executor.is_lost:
            return
        executor.is_lost = True
        for task in executor.tasks:
            if isinstance(task, Task):
                task.die(Cause.EXECUTOR_LOST, with_its_node=whole)

        def notice():
            self.executors.remove(executor)
            for task in list(executor.tasks):
                if isinstance(task, Task):
                    self.task_failed(task, "ExecutorLostFailure")
                elif task in self._users_jobs:
                    self._enqueue(task, 1)
            self._later(replace, _SECONDS_FOR_A_NEW_EXECUTOR)

        def replace():
            self.executors.append(Executor(executor.slots))
            self._schedule()

        self._later(notice, noticed_after)

    def kill_task(self, task):
        task.die(Cause.TASK_KILLED, with_its_node=False)
        self._later(lambda: self.task_failed(task, "Python worker exited unexpectedly"))

    def task_failed(self, task, error):
        job = task.job
        if self._free(task):
            job.errors[task.task_id] = error
            if len(job.errors) >= _TRIES:
                self._end(job, error)
            else:
                self._enqueue(job, 1)

    def task_returned(self, task, text):
        def finish():
            if not task.executor.is_lost and self._free(task):
                task.job.unfinished -= 1
                task.job.text += text
                if not task.job.unfinished:
                    self._end(task.job)
                self._schedule()

        self._later(finish)

    def free_slots(self):
        return sum(it.slots - len(it.tasks) for it in self.executors)

    def _later(self, action, seconds=0.05):
        self._world.timeline.after(seconds, action, self.pause)

    def _enqueue(self, job, tasks):
        if job.node_id is None or job.node_id in self.jobs:
            self._queue += [job] * tasks
            self._schedule()

    def _schedule(self):
        for executor in self.executors:
            while self._queue and len(executor.tasks) < executor.slots and not executor.is_lost:
                self._start(self._queue.pop(0), executor)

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
                self._schedule()

        executor.tasks.append(job)
        self._later(finish, job.seconds)

    def _free(self, task):
        if held := task in task.executor.tasks:
            task.executor.tasks.remove(task)
        return held

    def _drop(self, job):
        self._queue = [it for it in self._queue if it is not job]
        self._users_jobs = [it for it in self._users_jobs if it is not job]
        for task in self.tasks.values():
            if task.job is job and self._free(task):
                task.die(None, with_its_node=False)
        for executor in self.executors:
            executor.tasks[:] = [it for it in executor.tasks if it is not job]
        self._schedule()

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
