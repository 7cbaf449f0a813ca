"""The kernels' disk cache, in real processes, on a package of two small kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import REPOSITORY

pytestmark = pytest.mark.slow

HEAD = "from fedgraph.kernels.runtime import kernel\n"
HELPER = HEAD + "@kernel\ndef step():\n    return {}\n"
OUTER = HEAD + "from helper import step\n@kernel\ndef outer(x):\n    return x + step()\n"
PROBE = "from outer import outer; print(outer(10), sum(outer.stats.cache_hits.values()))"
# Root writes anywhere, unless it gives up that capability.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


@pytest.fixture
def package(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER.format(1))
    (tmp_path / "outer.py").write_text(OUTER)
    yield tmp_path
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


def call(package, *prefix, **variables):
    """The kernel's result in a new process, and whether it came from a cache."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(package), "PYTHONPATH": str(REPOSITORY), **variables}
    printed = subprocess.check_output(
        [*prefix, sys.executable, "-Bc", PROBE], cwd=package, env=environment, timeout=200
    )
    result, hits = map(int, printed.split())
    return result, bool(hits)


def test_a_change_to_an_inlined_helper_is_noticed(package):
    assert call(package) == (11, False)
    (package / "helper.py").write_text(HELPER.format(2))
    assert call(package) == (12, False)


@pytest.mark.skipif(bool(UNPRIVILEGED) and not shutil.which("setpriv"), reason="root needs setpriv for this")
def test_a_read_only_package_and_home(package, tmp_path_factory):
    call(package)
    subprocess.run(["chmod", "-R", "a-w", package], check=True)
    assert call(package, *UNPRIVILEGED, NUMBA_CACHE_DIR=str(tmp_path_factory.mktemp("numba"))) == (11, True)

    (package / "helper.py").chmod(0o644)
    (package / "helper.py").write_text(HELPER.format(2))
    before = {path: path.stat().st_mtime_ns for path in package.rglob("*")}
    assert call(package, *UNPRIVILEGED) == (12, False)
    assert {path: path.stat().st_mtime_ns for path in package.rglob("*")} == before
