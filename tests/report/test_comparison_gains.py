"""The overall gain of a comparison is one that the clients would see."""

import pytest

from fedgraph.report.comparison import Comparison


def arm(pooled, first, second):
    clients = {"a": {"test": {"ap": first, "examples": 300}}, "b": {"test": {"ap": second, "examples": 100}}}
    return {"metric": "ap", "runs": [{"test": {"ap": pooled}, "clients": clients}] * 2}


@pytest.mark.parametrize(
    "over, first, second, gain",
    [("local", 0.8, 0.4, 0.1), ("trees", 0.8, 0.8, 0), ("local", None, 0.7, 0.1), ("local", None, None, 0.5)],
)
def test_scores_on_different_scales_make_no_gain(over, first, second, gain):
    found = Comparison({"federated": arm(0.8, 0.8, 0.8), over: arm(0.3, first, second)})
    assert found.gain(over=over)[0] == pytest.approx(gain)
