"""The real job server and loop over real HTTP, with stand-ins for Spark and the Ray head."""

import contextlib
import threading
import time
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

from ray_on_spark.control.loop import Loop, Observer
from ray_on_spark.control.periodic import Repeater
from ray_on_spark.control.ray_client import RayReader
from ray_on_spark.control.spark_client import SparkReader
from ray_on_spark.control.state import HeadView, Settings
from ray_on_spark.sizing.plan import first_bounds
from ray_on_spark_server.http.app import create_app
from ray_on_spark_server.http.serving import BackgroundServer
from ray_on_spark_server.registry.registry import Registry
from ray_on_spark_server.spark.launcher import Launcher
from tests.support.plans import plan_for

SECRET, PAGE_KEY = "the-secret", "the-page-key"


class WaitingSpark:
    """Its jobs wait to be cancelled."""

    def __init__(self):
        self._cancelled = defaultdict(threading.Event)

    def run(self, group_id):
        self._cancelled[group_id].wait()
        del self._cancelled[group_id]
        return ""

    def cancel(self, group_id):
        if cancelled := self._cancelled.get(group_id):  # as in Spark, an early cancel is lost
            cancelled.set()

    def is_stopped(self):
        return False


def ignore(*_):
    pass


@contextlib.contextmanager
def job_server(max_nodes=3, spark=None):
    """Neither engine is ever read, so the loop knows of no load and no demand."""
    spark, clock, thread = spark or WaitingSpark(), time.monotonic, Repeater("loop", 1)
    settings = Settings("name", "v2", plan_for(min_workers=0, max_workers=max_nodes))
    registry = Registry("id", first_bounds(settings.plan), wake_loop=thread.wake)
    head, unread = SimpleNamespace(view=HeadView), Repeater("no reader", 1)
    readers = (
        RayReader(head, registry, ignore, unread, ignore, clock),
        SparkReader(spark, ignore, unread, ignore, clock),
    )
    observer = Observer(settings, registry, head, *readers, clock)
    control = mock.Mock(
        **{f"{it}.return_value": {} for it in ("status", "usage", "events", "logs", "close")}
    )
    app = create_app(registry, control, SECRET, PAGE_KEY)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(BackgroundServer(app, "127.0.0.1")))
        launcher = Launcher(registry, spark, lambda node: node.spark_job_group_id)
        stack.callback(launcher.close)
        loop = Loop(observer, registry, *readers, launcher, *[ignore] * 4)
        stack.enter_context(thread.running(loop.step))
        stack.callback(launcher.stop_workers)
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{server.port}",
            port=server.port,
            app=app,
            registry=registry,
            launcher=launcher,
            spark=spark,
            control=control,
        )
