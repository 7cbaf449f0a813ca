"""Install PyTorch's CPU build on Linux without a GPU, where PyPI's build brings gigabytes of CUDA libraries.

It does nothing if pip is configured with a source of its own, as no other may be contacted then.
"""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from scripts.pip_settings import pip_settings

_CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_SOURCES = {"index-url", "extra-index-url", "find-links", "no-index"}


def _has_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=60).returncode == 0


def _has_pinned_torch() -> bool:
    try:
        version = metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        return False
    return f"torch=={version}" in Path("constraints.txt").read_text().split()


def wants_cpu_build() -> bool:
    """Return whether this machine should take torch from PyTorch's index of CPU builds."""
    return sys.platform == "linux" and not _has_gpu() and not _SOURCES & pip_settings().keys()


def main() -> None:
    """Install torch alone. Its dependencies come from PyPI with fedgraph's others."""
    if _has_pinned_torch() or not wants_cpu_build():
        return
    print("There is no GPU here, so torch's CPU build is installed.", flush=True)
    options = ["--no-compile", "--no-deps", "--constraint", "constraints.txt", "--index-url", _CPU_INDEX]
    if subprocess.run([sys.executable, "-m", "pip", "install", *options, "torch"]).returncode:
        print(f"{_CPU_INDEX} failed, so torch comes from PyPI, with gigabytes of CUDA libraries.", file=sys.stderr)


if __name__ == "__main__":
    main()
