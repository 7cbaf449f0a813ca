import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from safetensors.numpy import load_file

from fedgraph.config.compose import expand
from fedgraph.federation.config import RunConfig
from fedgraph.federation.flower import serde
from fedgraph.federation.strategies.round_context import Contribution
from fedgraph.settings import pick
from fedgraph.training.weights import Weights
from tests.processes import PLUGIN, lines_of, summary_of

START = np.float32([1, 1])
UPDATES = np.float32([[0, 4], [1, 3], [2, 2], [4, 0], [50, -9]])
SHARES = [1, 2, 3, 4, 10]
MEAN = np.average(UPDATES, 0, SHARES)
CHANGE = MEAN - START

# One round of each, worked out from its paper with the defaults in conf/strategy.
EXPECTED = {
    "fedavg": MEAN,
    "fedprox": MEAN,
    "fedavgm": MEAN,
    "median": [2, 2],
    "trimmed_mean": [7 / 3, 5 / 3],
    "krum": [2, 2],
    "fedyogi": START + 0.01 * 0.1 * CHANGE / (0.1 * np.abs(CHANGE) + 1e-3),
    "fedadam": START + 0.01 * np.sqrt(1 - 0.99**2) / (1 - 0.9**2) * 0.1 * CHANGE / (0.1 * np.abs(CHANGE) + 1e-3),
    "fedsgd": START - 0.01 * np.sign(MEAN),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_strategy_steps_the_parameters_and_only_averages_the_buffers(name):
    (job,) = expand("simulate", [f"strategy={name}"])
    config = pick(RunConfig, job.config)
    serde.begin_run()
    weights = Weights({"w": START}, {"variance": np.float32([9]), "batches": np.array(0)})
    aggregator = config.strategy._aggregator_class()(config.strategy, 0, config.optimizer, {}, 1, weights, {})
    aggregator.train_config([2])
    updates = [
        Contribution(
            Weights({"w": update}, {"variance": np.float32([share / 100]), "batches": np.array(share)}),
            share,
        )
        for update, share in zip(UPDATES, SHARES, strict=True)
    ]
    aggregator.aggregate(dict(zip("abcde", updates, strict=True)))
    result = aggregator.weights
    assert weights.mismatch(result) is None
    np.testing.assert_allclose(result.parameters["w"], EXPECTED[name], rtol=1e-5)
    assert result.buffers["variance"] == pytest.approx(0.065) and result.buffers["batches"] == 6


def test_the_mean_has_the_bits_of_flowers_own():
    (job,) = expand("simulate", ["strategy=fedavg"])
    config = pick(RunConfig, job.config)
    serde.begin_run()
    random = np.random.default_rng(0)
    models = [{"w": random.normal(size=(9, 5)).astype(np.float32), "s": np.array(random.normal())} for _ in range(7)]
    shares = random.uniform(1, 50, len(models)).tolist()
    aggregator = config.strategy._aggregator_class()(config.strategy, 0, None, {}, 1, Weights(models[0], {}), {})
    aggregator.aggregate({str(i): Contribution(Weights(model, {}), shares[i]) for i, model in enumerate(models)})
    records = [
        RecordDict({"arrays": serde.to_record(model), "metrics": MetricRecord({"num-examples": share})})
        for model, share in zip(models, shares, strict=True)
    ]
    flowers, _ = FedAvg().aggregate_train(1, [Message(record, 1, "train") for record in records])
    for name, array in aggregator.weights.parameters.items():
        assert array.tobytes() == flowers[name].numpy().tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm", "fedadam", "fedsgd", "krum"])
def test_a_resumed_run_ends_as_an_undisturbed_one(command, tmp_path, parts, strategy):
    run = ("simulate", "data=partitions", f"data.root={parts}", f"strategy={strategy}", PLUGIN, "hooks=[interrupt]")
    run += ("rounds=6", "eval.every=3", "trainer.batch_size=32")
    command(*run, "out=whole")
    (tmp_path / "broken").touch()
    assert "client-1: broken on purpose" in command(*run, "out=resumed", status=1)
    failed = summary_of("resumed")
    assert (failed["status"], failed["rounds"], failed["faults"]) == ("failed", 3, {"missed": {"client-1": [4]}})
    (tmp_path / "broken").unlink()
    command("simulate", PLUGIN, "resume=true", "out=resumed")
    for name in ("last.safetensors", "model.safetensors"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert [(line["round"], "val" in line) for line in lines_of("resumed")] == [(r, r % 3 == 0) for r in range(1, 7)]


@pytest.mark.slow
def test_fedprox_holds_clients_near_the_model(command, parts):
    def weights(*overrides):
        command(
            "simulate",
            "data=partitions",
            f"data.root={parts}",
            "optimizer=sgd",
            "trainer.steps=8",
            "overwrite=true",
            "out=a",
            *overrides,
        )
        return np.concatenate([array.ravel() for array in load_file("a/last.safetensors").values()])

    start, plain = weights("rounds=0"), weights("rounds=1")
    assert np.array_equal(weights("rounds=1", "strategy=fedprox", "strategy.mu=0"), plain)
    # With lr * mu = 1, each step undoes all the earlier ones.
    assert (
        np.linalg.norm(weights("rounds=1", "strategy=fedprox", "strategy.mu=10") - start)
        < np.linalg.norm(plain - start) / 3
    )
