import os
from pathlib import Path

import pytest

from fedgraph.cli import main
from tests.processes import Processes
from tests.wheel import wheel

__all__ = ["wheel"]  # a fixture


@pytest.fixture(scope="session")
def real_data():
    """The folder of public graphs. CI sets FEDGRAPH_REQUIRE_DATA, so that nothing skips there."""
    folder = os.environ.get("FEDGRAPH_DATA")
    if folder and Path(folder).is_dir():
        return Path(folder).resolve()
    if os.environ.get("FEDGRAPH_REQUIRE_DATA"):
        pytest.fail(f"FEDGRAPH_DATA={folder} is not a folder")
    pytest.skip("set FEDGRAPH_DATA to the folder of public graphs")


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.close()


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run a fedgraph command in this process and in `tmp_path`. Returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main.run(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A small demo graph in three partition folders. Do not change them."""
    folder = tmp_path_factory.mktemp("parts")
    assert main.run(["partition", "data.nodes=300", "partition=random", f"out={folder}"]) == 0
    return folder


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    """Certificates for `parts`, and for a server on loopback. Do not change them."""
    folder = tmp_path_factory.mktemp("certs")
    assert main.run(["certs", "names=[client-0,client-1,client-2]", "hosts=[127.0.0.1]", f"out={folder}"]) == 0
    return folder
