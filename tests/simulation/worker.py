"""A model of a worker's Spark tasks, node agent and supervisor, after `ray_on_spark.node`."""

from ray_on_spark_server.nodes import Cause
from ray_on_spark_server.wire import CheckIn, ReportExit

_SECONDS_TO_SHUT_DOWN = 3


class Caller:
    """A task or an agent. It checks in with the job server until it falls silent."""

    def __init__(self, world, node_id, executor, task_id):
        self.node_id = node_id
        self.executor = executor
        self.task_id = task_id
        self.silent_since = None  # since it died, returned or hung
        self.delivered_at = world.timeline.now
        self._world = world
        self._is_calling = self._was_woken = self._is_leaving = False
        self._waits = 0

    def wake(self):
        self._was_woken = True
        if self._waits:
            self._check_in()

    def _check_in(self):
        if self.silent_since is not None or self._is_calling or self._is_leaving:
            return
        self._is_calling, self._was_woken = True, False
        call = CheckIn(
            node_id=self.node_id,
            attempt=self.task_id,
            host="host",
            host_cores=1,
            wakeup_port=int(self.task_id),
            executor=self.executor.name,
            **self._facts(),
        )

        def handle():
            self.delivered_at = self._world.timeline.now
            return self._world.registry.check_in(call, "")

        self._world.network.request(handle, self._on_reply)

    def _on_reply(self, reply):
        self._is_calling = False
        if self.silent_since is not None or self._is_leaving or (reply and self._obey(reply)):
            return
        self._waits += 1
        wait = self._waits
        seconds = 0.001 if self._was_woken else reply.interval if reply else 1.0
        self._world.timeline.after(seconds, lambda: wait == self._waits and self._check_in())


class Task(Caller):
    def __init__(self, world, job, executor, task_id):
        super().__init__(world, job.node_id, executor, task_id)
        self.job = job
        self.agent = None  # the agent that it holds a slot for
        self.started = None  # the agent that it started
        self.has_gone = False
        if world.take_trap("the next task hangs"):
            self.silent_since = world.timeline.now
            world.invariants.happened(self.node_id, Cause.CONTACT_LOST)
        elif job.is_return and executor.name == job.claim.executor:
            world.timeline.after(world.random.uniform(0.02, 0.2), self._connect)
        else:
            world.timeline.after(world.random.uniform(0.05, 1.5), self._check_in)

    @property
    def caller(self):
        """Whoever checks in under this task's id."""
        return self.started or self

    def die(self, cause):
        """`cause` is None when its job was cancelled."""
        world, self.has_gone = self._world, True
        if self.silent_since is None:
            self.silent_since = world.timeline.now
        if cause and not self.job.is_return:
            world.invariants.happened(self.node_id, cause, Cause.CONTACT_LOST)
        agent, self.agent = self.agent, None
        if agent:
            agent.lose(self, cause or Cause.TASK_KILLED)

    def finish(self, text):
        if not self.has_gone:
            self.has_gone, self.agent = True, None
            self.silent_since = self.silent_since or self._world.timeline.now
            self._world.spark.task_returned(self, text)

    def _facts(self):
        return {"epoch": self.job.epoch}

    def _obey(self, reply):
        if reply.action == "stop":
            self.finish("")
        elif reply.action == "run":
            self._is_leaving = True
            self.agent = self.started = Agent(self._world, self)
        return reply.action != "wait"

    def _connect(self):
        if not self.has_gone:
            self._world.agents[self.node_id].admit(self)


class Agent(Caller):
    def __init__(self, world, task):
        super().__init__(world, task.node_id, task.executor, task.task_id)
        self.slot_tasks = [task]
        self.lost_a_slot = False  # and Ray has not yet stopped computing there
        self._outlives_task = world.plan.groups[task.node_id.partition("-")[0]].outlives_task
        self._epoch, self._needed = task.job.epoch, 1
        self._is_ready = self._has_lost_one = self._is_watching = False
        self._is_busy = None
        world.agents[self.node_id] = self
        self.raylet = world.ray.boot(self)
        world.timeline.after(0.05, self._check_in)

    @property
    def has_slots(self):
        return len(self.slot_tasks) >= self._needed

    def admit(self, task):
        if self.silent_since is not None:
            task.finish("Its new Spark task cannot reach it.")
            return
        self._begin_epoch(task.job.epoch)
        if task.job.epoch < self._epoch:
            task.finish("")
            return
        self.slot_tasks.append(task)
        task.agent, self._needed = self, task.job.claim.tasks
        if self.has_slots:
            self.lost_a_slot = self.lost_a_slot and self._has_lost_one
            self.wake()

    def lose(self, task, cause):
        self.slot_tasks.remove(task)
        self.lost_a_slot = self._has_lost_one = True
        if self._outlives_task:
            self._world.timeline.after(0.2, self.wake)
        else:
            self.die(cause, with_its_node=False)

    def die(self, cause, with_its_node):
        world, self.lost_a_slot = self._world, True
        if self.silent_since is None:
            self.silent_since = world.timeline.now
        if cause is not Cause.TASK_KILLED:
            world.invariants.happened(self.node_id, cause, Cause.CONTACT_LOST)
        if with_its_node:
            self._is_leaving = True
            self.raylet.vanish()
        elif not self._is_leaving:
            self._is_leaving = True
            world.timeline.after(0.2, lambda: self._leave_orphaned(cause))

    def raylet_is_up(self):
        self._is_ready = True
        self.wake()

    def raylet_exited(self, cause):
        if not self._is_leaving:
            self._is_leaving = True
            self._world.timeline.after(0.25, lambda: self._report(cause, self._exit))

    def _facts(self):
        facts = {"ray_node_id": self.raylet.ray_node_id if self._is_ready else None}
        if self._outlives_task:
            is_whole = self.has_slots and not self._has_lost_one
            facts |= {"slot_socket": "it", "has_slots": is_whole, "lost_slot": self._has_lost_one}
        return facts | {"epoch": self._epoch, "is_busy": self._is_busy}

    def measure_soon(self):
        def measure():
            is_busy = self.raylet.uses_cpu_time if self._is_watching else None
            if is_busy != self._is_busy:
                self._is_busy = is_busy
                self.wake()

        if self._is_watching:
            self._world.timeline.after(0.2, measure)

    def _obey(self, reply):
        if reply.action == "stop":
            self._is_leaving = True
            self._world.invariants.note_obeyed_stop(self.raylet)
            self._end_raylet(lambda: self._report(None, self._exit))
        elif reply.action == "run":
            self._begin_epoch(reply.epoch)
            self._is_watching = bool(reply.cpu_window)
            self._is_busy = self._is_busy if self._is_watching else None
            self.measure_soon()
        return reply.action == "stop"

    def _begin_epoch(self, epoch):
        if epoch > self._epoch:
            self._release("")
            self._epoch, self._has_lost_one = epoch, False

    def _release(self, text):
        while self.slot_tasks:
            self.slot_tasks.pop().finish(text)

    def _leave_orphaned(self, cause):
        """The cause goes first, since all that Ray will tell is that the raylet got SIGTERM."""

        def end_raylet(answer):
            if answer is None:
                self._world.invariants.report_missed(self.node_id)
            self._end_raylet(lambda: self._report(cause, lambda text: None))

        self._post(self._exit_report(cause, cleared=False), end_raylet)

    def _end_raylet(self, then):
        self.raylet.terminate()

        def kill():
            self.raylet.vanish()
            then()

        self._world.timeline.after(_SECONDS_TO_SHUT_DOWN if self.raylet.is_alive else 0.1, kill)

    def _report(self, cause, then, tries=3):
        report = self._exit_report(cause, cleared=True)

        def heard(answer):
            if answer:
                then("")
                return
            self._world.invariants.report_missed(self.node_id)
            if tries > 1:
                self._report(cause, then, tries - 1)
            else:
                then(report.model_dump_json())

        self._post(report, heard)

    def _post(self, report, then):
        if self._world.frozen_driver.is_on or self._world.network.trouble.is_on:
            self._world.invariants.report_missed(self.node_id)
        self._world.network.request(lambda: self._world.registry.report_exit(report) or True, then)

    def _exit_report(self, cause, cleared):
        log_tail = "its log" if cause else ""
        return ReportExit(
            node_id=self.node_id,
            attempt=self.task_id,
            cause=cause,
            log_tail=log_tail,
            cleared=cleared,
        )

    def _exit(self, text):
        if self.silent_since is None:
            self.silent_since = self._world.timeline.now
            self._release(text)
