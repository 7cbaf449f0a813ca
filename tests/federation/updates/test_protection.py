"""Secure aggregation and differential privacy."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.stats import kstest, norm

import fedgraph
from fedgraph.federation import messages
from fedgraph.federation.client.app import Client
from fedgraph.federation.flower import secagg, serde
from fedgraph.federation.updates.secure import Masker
from fedgraph.report.run_folder import RunFolder
from tests.processes import PLUGIN, eventually, lines_of, summary_of

SECURE = "privacy.secure_aggregation=true"


@pytest.fixture
def simulate(command, parts, monkeypatch):
    monkeypatch.setattr(RunFolder, "_write_report", lambda *_: None)  # no test here reads it

    def run(out, *overrides, status=0):
        settings = ("data=partitions", f"data.root={parts}", "trainer=full_batch", PLUGIN, "rounds=2")
        printed = command("simulate", *settings, f"out={out}", *overrides, status=status)
        return printed if status else load_file(f"{out}/last.safetensors")

    return run


@pytest.fixture(scope="module")
def start(parts, tmp_path_factory):
    """The default model's first weights."""
    out = tmp_path_factory.mktemp("start")
    fedgraph.simulate("partitions", f"data.root={parts}", rounds=0, out=out, quiet=True)
    return vector(load_file(out / "last.safetensors"))


@pytest.fixture
def tap(monkeypatch):
    """Shows `watch` each of the server's messages on its way to a client, and keeps the replies."""
    handle, replies = Client.handle, []

    def install(watch=lambda name, message: None):
        def tapped(client, payload):
            watch(client.name, message := serde.deserialise(payload))
            replies.append(serde.deserialise(reply := handle(client, serde.serialise(message))))
            return reply

        monkeypatch.setattr(Client, "handle", tapped)
        return replies

    return install


def vector(weights):
    return np.concatenate([array.ravel() for array in weights.values()])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [("model=third_party", "optimizer=sgd", "strategy=fedavgm"), ("strategy=fedsgd",)])
def test_the_masked_sum_is_the_plain_one_and_no_update_is_seen(simulate, tap, settings):
    start, plain = simulate("start", *settings, "rounds=0"), simulate("plain", *settings)
    replies = tap()
    secure = simulate("secure", *settings, SECURE)
    np.testing.assert_allclose(vector(secure), vector(plain), atol=1e-5)
    assert np.abs(vector(secure) - vector(start)).max() > 1e-3
    assert {name for reply in replies for name in reply.content.array_records} == {"masked", "val", "test"}
    masked = [messages.read_arrays(one.content, "masked")["masked"] for one in replies if "masked" in one.content]
    assert len(masked) == 6 and all(kstest(one / 2**32, "uniform").pvalue > 1e-7 for one in masked)
    assert summary_of("secure")["privacy"] == {"secure_aggregation": True}


def test_a_client_lost_at_any_stage_leaves_the_sum_of_the_others(simulate, tap):
    """Round 1 loses it at the first stage, and so on. By the last, its update is in."""

    def losing(when):
        def watch(name, message):
            if name == "client-1" and when(messages.read_note(message.content, messages.RoundRequest).round, message):
                raise ConnectionError

        tap(watch)

    settings, stages = ("rounds=4", "eval.every=4", "round.quorum=0.6", "optimizer=sgd"), secagg.Stage.all()
    with_all = simulate("all", *settings)
    losing(lambda number, message: 0 < number < 4)
    without = simulate("without", *settings)
    assert np.abs(vector(with_all) - vector(without)).max() > 1e-3
    losing(lambda number, message: 0 < number <= 4 and secagg.stage_of(message) == stages[number - 1])
    np.testing.assert_allclose(vector(simulate("secure", *settings, SECURE)), vector(without), atol=1e-6)
    assert summary_of("secure")["faults"]["missed"] == {"client-1": [1, 2, 3, 4]}


def test_a_round_begins_again_for_a_client_that_restarted(simulate, monkeypatch):
    handle, restarted = Client.handle, []

    def restarting(client, payload):
        if client.name == "client-1" and b"collect_masked" in payload and not restarted:
            restarted.append(client.gate.run.state.pop(Masker))
        return handle(client, payload)

    plain = simulate("plain", "rounds=1")
    monkeypatch.setattr(Client, "handle", restarting)
    np.testing.assert_allclose(vector(simulate("secure", "rounds=1", SECURE)), vector(plain), atol=1e-6)
    assert summary_of("secure")["faults"] == {"retries": 1}


def test_an_update_that_cannot_be_summed_is_dropped(simulate):
    settings = ("hooks=[poison]", "rounds=3", "eval.every=9", "optimizer=sgd", "round.quorum=0.5")
    plain, secure = simulate("plain", *settings), simulate("secure", *settings, SECURE)
    np.testing.assert_allclose(vector(secure), vector(plain), atol=1e-6)
    assert summary_of("secure")["faults"]["dropped"] == {"client-1": [2], "client-2": [3]}


@pytest.mark.parametrize(
    ("stage", "change", "reason"),
    [
        ("collect_masked_vectors", None, "no update but a masked one"),
        ("setup", {secagg.Key.THRESHOLD: 1}, "a majority must unmask"),
        ("unmask", {secagg.Key.DEAD_NODE_ID_LIST: [3]}, "both of a client's secrets"),
        ("unmask", {secagg.Key.ACTIVE_NODE_ID_LIST: [3, 3]}, "repeats one, or leaves this one out"),
    ],
)
def test_a_client_refuses_a_request_that_would_unmask_it(simulate, tap, stage, change, reason):
    def alter(name, message):
        if secagg.stage_of(message) == stage and change:
            message.content[secagg.RECORD_KEY_CONFIGS].update(change)
        elif secagg.stage_of(message) == stage:
            del message.content[secagg.RECORD_KEY_CONFIGS]

    tap(alter)
    assert reason in simulate("run", SECURE, status=2)


def test_masks_depend_on_their_whole_seed_and_digits_add_up_exactly():
    generate = sys.modules[secagg.secaggplus_mod.__module__].pseudo_rand_gen
    alike_when_folded = [generate(byte * 32, secagg.MODULUS, [(4,)])[0] for byte in (b"a", b"b")]
    assert not np.array_equal(*alike_when_folded)
    values, base = np.array([0, 1e-7, -3.25, 1e6, -1e6]), secagg.base_for(15)
    digits = secagg.to_digits(values, base)
    assert np.abs(digits).max() <= base / 2 and 15 * base < secagg.MODULUS
    np.testing.assert_allclose(secagg.from_digits(15 * digits, base), 15 * values, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_secure_aggregation_across_processes_outlives_a_client(processes, simulate, parts, tmp_path):
    settings = (PLUGIN, "trainer=full_batch", "exchange=none", "rounds=3", "round.quorum=0.6", "optimizer=sgd")
    (tmp_path / "pause-client-1-2").touch()
    server = processes.server("insecure=true", *settings, "hooks=[pause]", SECURE, "round.timeout=30", "out=real")
    clients = [processes.client(parts / f"client-{i}", "insecure=true", PLUGIN) for i in range(3)]
    eventually(lambda: (tmp_path / "paused-client-1-2").exists() or server.popen.poll() is not None)
    clients[1].kill()

    @fedgraph.register_hook("gone")
    class Gone(fedgraph.Hook):
        def on_round_start(self, state):
            if state.client == "client-1" and state.round > 1:
                raise fedgraph.RunError("gone")

    plain = simulate("plain", *settings, "hooks=[gone]")
    server.exits()
    assert [line["train"]["clients"] for line in lines_of("real")] == [3, 2, 2]
    np.testing.assert_allclose(vector(load_file("real/last.safetensors")), vector(plain), atol=1e-6)


@pytest.mark.parametrize("more", [("compression.model=int8",), (SECURE, "strategy=fedsgd")])
def test_updates_are_clipped_and_the_noise_is_as_stated(simulate, start, more):
    settings = ("rounds=1", "optimizer=sgd", "optimizer.lr=1", "optimizer.weight_decay=0", "privacy.dp.clip=0.01")
    quiet = vector(simulate("quiet", *settings, *more, "privacy.dp.noise=1e-4")) - start
    assert 0.002 < np.linalg.norm(quiet) < 0.0101
    noise = vector(simulate("noisy", *settings, *more, "privacy.dp.noise=30")) - start - quiet
    assert kstest(noise, "norm", args=(0, 30 * 0.01 / 3)).pvalue > 1e-7


def test_noise_follows_no_seed_and_epsilon_counts_every_round(simulate):
    def run(out, *overrides):
        np.random.seed(0)  # noqa: NPY002
        return vector(simulate(out, "privacy.dp.noise=4", *overrides))

    def delta_at(epsilon, mu):  # Balle and Wang (2018), Theorem 8
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    assert (run("a") != run("b")).mean() > 0.99
    run("a", "resume=true", "rounds=5")
    spent = summary_of("a")["privacy"]
    assert spent["delta"] == 1e-5 == pytest.approx(delta_at(spent["epsilon"], math.sqrt(5) / 4), rel=1e-4)
    assert delta_at(spent["epsilon_replaced"], 2 * math.sqrt(5) / 4) == pytest.approx(1e-5, rel=1e-4)
    assert "Leave that out" in simulate("a", "resume=true", "rounds=6", "privacy.dp.noise=9", status=2)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ((SECURE, "strategy=median"), "reads each client's update"),
        (("privacy.dp.noise=1", "strategy=scaffold"), "reads each client's update"),
        ((SECURE, "strategy.fraction=0.6"), "needs 3 clients"),
        ((SECURE, "compression.model=half"), "cannot be compressed"),
        ((SECURE, "strategy=alone"), "shares no weights"),
        ((SECURE, "strategy=talkative"), "payload would travel outside"),
        (("privacy.dp.noise=1", "model=third_party"), "norm.running_mean learns from the data"),
        (("privacy.dp.clip=2",), "does nothing without noise"),
        (("exchange=aggregates", "exchange.delta=0.01"), "does nothing without noise"),
    ],
)
def test_what_would_void_a_protection_is_refused(simulate, settings, reason):
    fedgraph.register_method("talkative")(
        type("Talkative", (fedgraph.Method,), {"train": lambda self, client: client.reply.update(a=1)})
    )
    assert reason in simulate("run", *settings, status=2)
    assert not Path("run/model.safetensors").exists()
