"""A worker's Spark task and its supervisor, as `ray_on_spark.node` has them behave."""

from ray_on_spark_server.nodes import Cause
from ray_on_spark_server.wire import CheckIn, ReportExit

_SECONDS_FOR_GOODBYE = 3


class Task:
    def __init__(self, world, job, executor, task_id):
        self.job = job
        self.executor = executor
        self.task_id = task_id
        self.node_id = job.node_id
        self.raylet = None
        self.silent_since = None  # since it died, returned or hung
        self.delivered_at = world.timeline.now
        self._world = world
        self._is_ready = self._is_calling = self._was_woken = self._is_leaving = False
        self._rests = 0
        world.timeline.after(world.random.uniform(0.05, 1.5), self._check_in)
        if world.take_trap("the next task hangs"):
            self.silent_since = world.timeline.now
            world.invariants.happened(self.node_id, Cause.CONTACT_LOST)

    def wake(self):
        self._was_woken = True
        if self._rests:
            self._check_in()

    def die(self, cause, with_its_node):
        """`cause` is None when its job was cancelled."""
        world = self._world
        if self.silent_since is None:
            self.silent_since = world.timeline.now
        if cause:
            world.invariants.happened(self.node_id, cause, Cause.CONTACT_LOST)
        if self.raylet is None:
            return
        if with_its_node:
            self._is_leaving = True
            self.raylet.vanish()
        elif not self._is_leaving:
            self._is_leaving = True
            world.timeline.after(0.2, lambda: self._leave_orphaned(cause or Cause.TASK_KILLED))

    def raylet_is_up(self):
        self._is_ready = True
        self.wake()

    def raylet_exited(self, cause):
        if not self._is_leaving:
            self._is_leaving = True
            self._world.timeline.after(0.25, lambda: self._report(cause, self._return))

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
            ray_node_id=self.raylet.ray_node_id if self._is_ready else None,
        )

        def handle():
            self.delivered_at = self._world.timeline.now
            return self._world.registry.check_in(call, "")

        self._world.network.request(handle, self._obey)

    def _obey(self, reply):
        self._is_calling = False
        if self.silent_since is not None or self._is_leaving:
            return
        if reply and reply.action == "stop":
            self._stop()
            return
        if reply and reply.action == "run" and not self.raylet:
            self.raylet = self._world.ray.boot(self)
        self._rests += 1
        rest = self._rests
        seconds = 0.001 if self._was_woken else reply.interval if reply else 1.0
        self._world.timeline.after(seconds, lambda: rest == self._rests and self._check_in())

    def _stop(self):
        self._is_leaving = True
        if self.raylet is None:
            self._return("")
        else:
            self._world.invariants.note_obeyed_stop(self.raylet)
            self._end_raylet(lambda: self._report(None, self._return))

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

        self._world.timeline.after(_SECONDS_FOR_GOODBYE if self.raylet.is_alive else 0.1, kill)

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

    def _return(self, text):
        if self.silent_since is None:
            self.silent_since = self._world.timeline.now
            self._world.spark.task_returned(self, text)
