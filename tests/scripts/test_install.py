"""How `make` chooses a Python and a build of torch. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import REPOSITORY

# This Python, which claims another version or platform.
DISGUISED = """#!/bin/sh
[ "$1" = -c ] || exit 1
code=$2
shift 2
exec {python} -c "import sys, platform; {disguise}
$code" "$@"
"""
OLD = "sys.version_info = (3, 9, 18); platform.python_version = lambda: '3.9.18'"
INTEL_MAC = (
    "import sysconfig; sysconfig.get_config_vars(); sys.platform = 'darwin'; platform.machine = lambda: 'x86_64'"
)


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def make_venv(folder, **variables):
    (folder / "tools").mkdir(exist_ok=True)
    if not (folder / "tools/head").exists():
        for name in ("head", "cat"):
            (folder / "tools" / name).symlink_to(shutil.which(name))
    environment = {"PATH": f"{folder}/bin:{folder}/tools", "HOME": str(folder), **variables}
    command = ["/bin/sh", REPOSITORY / "scripts/make_venv.sh"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(("disguise", "reason"), [(OLD, "is Python 3.9.18"), (INTEL_MAC, "is built for Intel")])
def test_an_unfit_python_is_told_what_is_needed(tmp_path, disguise, reason):
    program(tmp_path / "bin/python3", DISGUISED.format(python=sys.executable, disguise=disguise))
    done = make_venv(tmp_path, PYTHON="python3")
    assert done.returncode == 2
    assert "needs Python 3.11 to 3.14" in done.stderr
    assert f"python3 {reason}" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_a_fit_python_is_found_and_replaces_an_unfit_environment(tmp_path):
    for path in ("bin/python3", ".venv/bin/python"):
        program(tmp_path / path, DISGUISED.format(python=sys.executable, disguise=OLD))
    program(tmp_path / ".pyenv/versions/3.12.1/bin/python3", f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    assert make_venv(tmp_path).returncode == 0
    subprocess.run(
        [tmp_path / ".venv/bin/python", "-c", "import sys, pip; assert sys.version_info >= (3, 11)"], check=True
    )
    (tmp_path / ".venv/mine").touch()
    assert make_venv(tmp_path).returncode == 0
    assert (tmp_path / ".venv/mine").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux does PyPI's torch bring CUDA")
@pytest.mark.parametrize(
    ("variables", "gpu", "expected"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"PIP_INDEX_URL": "http://127.0.0.1:1/simple"}, False, False),
        ({"PIP_FIND_LINKS": "wheels"}, False, False),
    ],
)
def test_the_cpu_build_is_for_a_machine_without_a_gpu_or_an_index(tmp_path, variables, gpu, expected):
    program(tmp_path / "nvidia-smi", f"#!/bin/sh\nexit {0 if gpu else 9}\n")
    environment = {"PATH": str(tmp_path), "PIP_CONFIG_FILE": os.devnull, **variables}
    probe = [sys.executable, "-c", "from scripts.install_torch import wants_cpu_build; print(wants_cpu_build())"]
    assert subprocess.check_output(probe, cwd=REPOSITORY, env=environment, text=True).strip() == str(expected)
