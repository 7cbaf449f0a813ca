"""Jobs that take turns at the ends of their stages."""

import threading
from functools import partial

import pytest

from fedgraph.workers import Lockstep, end_stage


def staged(log, name, stages, error=None):
    for stage in range(stages):
        log.append(f"{name}{stage}")
        end_stage()
    if error:
        raise error


def test_each_job_runs_a_stage_before_any_runs_its_next():
    lockstep = Lockstep(3)
    for _ in range(20):
        log = []
        lockstep.run([partial(staged, log, *job) for job in (("a", 3), ("b", 1), ("c", 4))])
        assert " ".join(log) == "a0 b0 c0 a1 c1 a2 c2 c3"


def test_the_others_finish_before_a_jobs_error_is_raised():
    log = []
    with pytest.raises(KeyError):
        Lockstep(2).run([partial(staged, log, "a", 1, KeyError()), partial(staged, log, "b", 3)])
    assert log == ["a0", "b0", "b1", "b2"]


def test_a_jobs_own_thread_ends_no_stage():
    log = []

    def delegating():
        helper = threading.Thread(target=staged, args=(log, "a", 2))
        helper.start()
        helper.join(10)

    Lockstep(2).run([delegating, partial(staged, log, "b", 2)])
    assert log == ["a0", "a1", "b0", "b1"]


def test_more_jobs_than_threads_are_refused():
    with pytest.raises(ValueError, match="2 jobs for 1"):
        Lockstep(1).run([print, print])
