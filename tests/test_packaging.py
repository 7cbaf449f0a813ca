"""Outside the checkout, an installed fedgraph finds its code and its configs."""

import pytest

from tests.processes import summary_of
from tests.wheel import Installation, copy_sources, run


@pytest.fixture
def git_url(tmp_path):
    clone = copy_sources(tmp_path / "clone")
    git = ("git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    return Installation.of(f"git+{clone.as_uri()}", tmp_path / "environment")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_simulate_runs_from_an_installation(source, request, tmp_path):
    installed = request.getfixturevalue(source)
    overrides = ("data.nodes=200", "clients=2", "partition=random", "rounds=1", "out=run")
    run(installed.fedgraph, "simulate", *overrides, cwd=tmp_path, env=installed.environment)
    summary = summary_of(tmp_path / "run")
    assert (summary["rounds"], summary["graph"]["nodes"], len(summary["clients"])) == (1, 200, 2)
