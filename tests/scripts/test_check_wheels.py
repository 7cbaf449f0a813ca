"""The check of the pins, against an index in a folder."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.processes import REPOSITORY

TAGS = {
    "Linux x86-64": "manylinux_2_28_x86_64",
    "Linux arm64": "manylinux_2_28_aarch64",
    "macOS arm64": "macosx_14_0_arm64",
}


@pytest.mark.parametrize("missing", [None, *TAGS])
def test_it_names_the_platform_that_lacks_a_wheel(tmp_path, missing):
    project = tmp_path / "simple/sample"
    project.mkdir(parents=True)
    names = [f"sample-1.0-cp311-abi3-{tag}.whl" for platform, tag in TAGS.items() if platform != missing]
    for name in names:
        with zipfile.ZipFile(project / name, "w") as wheel:
            wheel.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
    (project / "index.html").write_text("".join(f'<a href="{name}">{name}</a>' for name in names))
    (tmp_path / "pins.txt").write_text("sample==1.0\n")
    environment = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": project.parent.as_uri(), "HOME": str(tmp_path)}
    command = [sys.executable, "-m", "scripts.check_wheels", tmp_path / "pins.txt", "--python", "3.12"]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == (1 if missing else 0), done.stderr
    assert [platform for platform in TAGS if platform in done.stderr] == ([missing] if missing else [])
