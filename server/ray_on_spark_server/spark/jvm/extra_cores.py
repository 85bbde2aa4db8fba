"""Makes Spark's scheduler believe for a while that an executor has more free cores than it has.

That is the only way to start a task on a full executor without ending another. An executor runs
whatever the driver sends it, so only the driver's count of free cores has to change. When the extra
cores are taken away again, that count may go below zero. Spark then starts nothing there until
enough tasks have ended.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from .availability import ERRORS_TO_GIVE_UP, JvmCalls
from .catalog import EXTRA_CORES, RANKING
from .gateway import java_class

COMPILER = "org.codehaus.janino.ClassBodyEvaluator"  # Spark SQL compiles its queries with it
_LEASE_MILLISECONDS = 10_000

# This part runs in the JVM for two reasons. The extra cores must go even if this process is killed,
# so they are a lease that expires there. And Spark's scheduler changes the count without a lock,
# so it may only be changed under the lock of the scheduler's inbox, between two messages.
_LEASE = """
import java.lang.reflect.Field;
import java.util.Map;

private Object inbox, executor;
private int extra;
private long deadline;
private boolean hasTimer;

// It names none of Spark's classes: the compiler would load every class that they mention.
public boolean find(Object context, String executorId) throws Exception {
    Object dispatcher = read(read(read(context, "_env"), "rpcEnv"), "dispatcher");
    Map endpoints = (Map) read(dispatcher, "endpoints");
    boolean isLocal = !endpoints.containsKey("CoarseGrainedScheduler");
    String name = isLocal ? "LocalSchedulerBackendEndpoint" : "CoarseGrainedScheduler";
    Object loop = endpoints.get(name);
    inbox = isLocal ? ((Map) read(loop, "endpoints")).get(name) : read(loop, "inbox");
    while (true) {
        synchronized (inbox) {
            if (isBetweenMessages()) {
                executor = isLocal ? read(inbox, "endpoint") : dataOf(context, executorId);
                return executor != null;
            }
        }
        Thread.sleep(1L);
    }
}

public synchronized double renew(int wanted, long milliseconds) throws Exception {
    deadline = System.nanoTime() / 1000000L + milliseconds;
    change(wanted);
    if (extra != 0 && !hasTimer) {
        Thread timer = new Thread(this, "ray-on-spark extra cores");
        timer.setDaemon(true);
        timer.start();
        hasTimer = true;
    }
    notifyAll();
    return Math.max(0.0, extra - ((Number) read(executor, "freeCores")).doubleValue());
}

public synchronized void run() {
    try {
        while (extra != 0) {
            long left = deadline - System.nanoTime() / 1000000L;
            if (left > 0L) wait(left); else change(0);
        }
    } catch (Exception error) {
        throw new RuntimeException(error);
    } finally {
        hasTimer = false;
    }
}

private void change(int wanted) throws Exception {
    while (extra != wanted) {
        synchronized (inbox) {
            if (isBetweenMessages()) {
                Field free = field(executor, "freeCores");
                free.set(executor, sum(free.get(executor), wanted - extra));
                extra = wanted;
                return;
            }
        }
        Thread.sleep(1L);
    }
}

private boolean isBetweenMessages() throws Exception {
    return ((Number) read(inbox, "numActiveThreads")).intValue() == 0;
}

private static Object dataOf(Object context, String executorId) throws Exception {
    Object all = read(read(context, "_schedulerBackend"), "executorDataMap");
    scala.Option found = ((scala.collection.Map) all).get(executorId);
    return found.isDefined() ? found.get() : null;
}

// The count is a decimal from Spark 4.3, where a task may take a fraction of a core.
private static Object sum(Object count, int more) {
    if (count instanceof Integer) return Integer.valueOf(((Integer) count).intValue() + more);
    scala.math.BigDecimal addend = new scala.math.BigDecimal(new java.math.BigDecimal(more));
    return ((scala.math.BigDecimal) count).$plus(addend);
}

private static Object read(Object owner, String name) throws Exception {
    return field(owner, name).get(owner);
}

// Scala puts the class's name before that of a private field which an inner class uses.
private static Field field(Object owner, String name) throws Exception {
    for (Class kind = owner.getClass(); kind != null; kind = kind.getSuperclass()) {
        Field[] fields = kind.getDeclaredFields();
        for (int place = 0; place < fields.length; place++) {
            if (("$$" + fields[place].getName()).endsWith("$$" + name)) {
                fields[place].setAccessible(true);
                return fields[place];
            }
        }
    }
    throw new NoSuchFieldException(name);
}
"""


class ExtraCores:
    """The extra cores of one application's executors, by executor id."""

    def __init__(self, context: Any) -> None:
        self._calls = JvmCalls(context)
        self._class: Any = None
        self._leases: dict[str, tuple[Any, int]] = {}  # each with the cores that it now gives
        self._lock = threading.RLock()

    def may_work(self) -> bool:
        """False once a call has failed. Without ranking, the wrong tasks would get the cores."""
        return self._calls.has(EXTRA_CORES, RANKING)

    def try_out(self, executor_id: str) -> bool:
        """Whether it works. The first call compiles the lease, so it is not part of the start."""
        with self._lock:
            for _ in range(ERRORS_TO_GIVE_UP):
                if self.may_work() and self._class is None:
                    with self._calls.attempt(EXTRA_CORES):
                        compiled = self._compiled()
                        if (lease := self._lease_on(executor_id, compiled)) is not None:
                            lease.renew(0, 0)
                        self._class = compiled
            return self.may_work()

    def keep(self, wanted: Mapping[str, int]) -> dict[str, float]:
        """Call it every few seconds. Returns how many cores tasks use beyond each one's real ones.

        That can be more than are wanted now, since tasks that have started run to their end.
        """
        beyond = {}
        with self._lock:
            for executor_id in wanted.keys() | self._leases.keys():
                if executor_id in self._leases or self.try_out(executor_id):
                    with self._calls.attempt(EXTRA_CORES):
                        beyond[executor_id] = self._keep_on(executor_id, wanted.get(executor_id, 0))
        return {name: it for name, it in beyond.items() if it}

    def forget_all_but(self, executor_ids: frozenset[str]) -> None:
        """The count of a lost executor never changes again."""
        with self._lock:
            self._leases = {name: it for name, it in self._leases.items() if name in executor_ids}

    def _keep_on(self, executor_id: str, cores: int) -> float:
        lease, before = self._leases.pop(executor_id, (None, 0))
        if lease is None and (lease := self._lease_on(executor_id, self._class)) is None:
            return 0
        beyond = float(lease.renew(cores, _LEASE_MILLISECONDS))
        if cores > beyond or cores > before:
            self._calls.scala.schedulerBackend().reviveOffers()
        if cores or beyond:
            self._leases[executor_id] = lease, cores
        return beyond

    def _lease_on(self, executor_id: str, compiled: Any) -> Any:
        """None if Spark has no such executor."""
        lease = compiled.newInstance()
        return lease if lease.find(self._calls.scala, executor_id) else None

    def _compiled(self) -> Any:
        context = self._calls.context
        compiler = java_class(context, COMPILER)()
        interfaces = context._gateway.new_array(java_class(context, "java.lang.Class"), 1)
        interfaces[0] = java_class(context, "java.lang.Runnable")._java_lang_class
        compiler.setImplementedInterfaces(interfaces)
        compiler.cook(_LEASE)
        return compiler.getClazz()
