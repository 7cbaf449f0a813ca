"""A server stops waiting once it has refused all its clients, and not before."""

import pytest

from fedgraph.federation.server.refusals import Refusals


def refusing(*names):
    refusals = Refusals()
    for name in names:
        refusals.refused(name, "no")
    return refusals


def test_strangers_and_repeated_attempts_leave_somebody_to_wait_for():
    assert not refusing("x", "y", "a").leave_nobody(("a", "b"), 2, at_once=True)
    assert not refusing("a", "a", "a").leave_nobody((), 2, at_once=True)
    assert not refusing("a").leave_nobody((), None, at_once=True)
    assert refusing("b", "a").leave_nobody(("a", "b"), 2, at_once=True)


def test_a_refused_client_has_time_to_come_back():
    refusals = refusing("a", "b")
    assert not refusals.leave_nobody((), 2, at_once=False)
    refusals.admitted("a")
    refusals.refused("x", "no")
    assert not refusals.leave_nobody((), 2, at_once=True)


@pytest.mark.slow
def test_a_server_that_has_refused_all_its_clients_stops_with_the_reason(processes, parts):
    server = processes.server("insecure=true", "clients=2", "wait=600", "out=run")
    assert "Partitioning mismatch" in processes.client(parts / "client-0", "insecure=true").exits(2)
    assert server.popen.poll() is None
    processes.client(parts / "client-1", "insecure=true").exits(2)
    printed = server.exits(2, seconds=60)
    assert "refused all its clients" in printed
    assert "client-1: Partitioning mismatch" in printed
