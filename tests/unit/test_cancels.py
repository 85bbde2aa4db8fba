import threading
from types import SimpleNamespace

import pytest

from ray_on_spark import StartupError
from ray_on_spark.sizing.probe import probe_executor
from ray_on_spark_server.spark.cancels import Cancels


@pytest.fixture
def job():
    end = threading.Event()
    thread = threading.Thread(target=end.wait, daemon=True)
    thread.start()
    yield SimpleNamespace(thread=thread, end=end.set)
    end.set()


def test_a_job_is_cancelled_again_after_a_cancel_that_failed_and_one_that_was_forgotten(job):
    answers = [lambda: 1 / 0, lambda: None, job.end]
    cancels = Cancels(SimpleNamespace(cancel=lambda group: answers.pop(0)()))
    cancels.add("a", job.thread)
    cancels.send_until_ended(30)
    assert not (answers or cancels or job.thread.is_alive())


def test_a_job_that_stays_is_given_up_on_and_a_withdrawn_one_is_left_alone(job):
    sent = []
    cancels = Cancels(SimpleNamespace(cancel=sent.append))
    cancels.add("stays", job.thread)
    cancels.add("wanted again", job.thread)
    cancels.withdraw("wanted again")
    cancels.send_until_ended(0)
    assert sent == ["stays"]
    assert cancels


def test_many_jobs_are_cancelled_a_few_at_a_time():
    sent, ended, ending = [], [], []

    def thread_of(group):
        return SimpleNamespace(is_alive=lambda: True, join=lambda seconds: ended.append(group))

    def cancel(group):
        sent.append(group)
        ending.append(len(sent) - len(ended))

    cancels = Cancels(SimpleNamespace(cancel=cancel))
    for number in range(100):
        cancels.add(number, thread_of(number))
    cancels.send()
    assert (sent, max(ending)) == (list(range(100)), 8)


def test_a_probe_that_gets_no_slot_leaves_no_job(job):
    spark = SimpleNamespace(run=lambda _: job.thread.join(), cancel=lambda group: job.end())
    with pytest.raises(StartupError, match="Spark ran no task within"):
        probe_executor(spark, "127.0.0.1", "127.0.0.1", timeout=0.01, say=print)
    assert not job.thread.is_alive()
