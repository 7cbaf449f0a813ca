"""The package as its users get it: built, and installed in an environment of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.processes import REPOSITORY


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _lend_kernels(folder):
    """Save an installation from compiling what the checkout has."""
    ours = REPOSITORY / "fedgraph" / "kernels"
    (folder / "__pycache__").mkdir(exist_ok=True)
    for compiled in ours.glob("__pycache__/*.nb[ic]"):
        shutil.copy(compiled, folder / "__pycache__")


@dataclass(frozen=True)
class Installation:
    """An environment that borrows the dependencies of this one, but not its fedgraph."""

    root: Path

    @classmethod
    def of(cls, requirement, root):
        venv.create(root, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
        # Python reads no .pth file in a folder that a .pth file names, so the editable install stays out.
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        installed, python = cls(root), root / "bin" / "python"
        options = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
        run(python, "-m", "pip", "install", *options, requirement, cwd=root, env=installed.environment)
        probe = "from fedgraph.config.help import CONF; print(CONF)"
        assert (
            Path(run(python, "-c", probe, cwd=root, env=installed.environment).strip())
            == site.resolve() / "fedgraph/conf"
        )
        _lend_kernels(site / "fedgraph" / "kernels")
        return installed

    @property
    def fedgraph(self):
        return self.root / "bin" / "fedgraph"

    @property
    def environment(self):
        return {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def copy_sources(folder, *paths):
    """The files under `paths` that a commit of the working tree would hold."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *paths, cwd=REPOSITORY)
    for name in filter(None, listed.split("\0")):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(REPOSITORY / name, folder / name)
    return folder


def image_sources():
    """What docker/Dockerfile copies from the repository."""
    lines = [line.split() for line in (REPOSITORY / "docker/Dockerfile").read_text().splitlines()]
    copies = [words for words in lines if words[:1] == ["COPY"] and not words[1].startswith("--from")]
    return {source for words in copies for source in words[1:-1]}


_installed = {}


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from only the files that the image is built from. Each module that imports this shares the one."""
    if not _installed:
        folder = tmp_path_factory.mktemp("wheel")
        sources = copy_sources(folder / "sources", *image_sources())
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, sources, cwd=folder)
        shutil.rmtree(sources)
        _installed["wheel"] = Installation.of(next(folder.glob("*.whl")), folder / "environment")
    return _installed["wheel"]
