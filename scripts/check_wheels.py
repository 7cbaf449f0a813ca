"""Check that every pin can be installed on each platform and Python that fedgraph supports.

A pin needs a wheel, unless it is listed here as built from source. uv resolves the pins for each platform from the
sources that pip is configured with, and reads only their metadata.

    python -m scripts.check_wheels [constraints.txt] [--python 3.11]
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from scripts.pip_settings import pip_settings

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
# uv's names. The image's Debian 12 has glibc 2.36.
PLATFORMS = {
    "Linux x86-64": "x86_64-manylinux_2_36",
    "Linux arm64": "aarch64-manylinux_2_36",
    "macOS arm64": "aarch64-apple-darwin",
}
# These have no wheel, and need no compiler.
PURE_PYTHON = ("antlr4-python3-runtime",)
# The build stage of docker/Dockerfile compiles these.
COMPILED = {"Linux arm64": ("pymetis",)}

# The variable in which uv takes each of pip's settings. An index's address may hold a password, so it is no argument.
_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_INDEX", "cert": "SSL_CERT_FILE"}


def _uv(settings: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The command and the environment with which uv looks where pip would, and nowhere else."""
    environment = {key: value for key, value in os.environ.items() if key == "UV_CACHE_DIR" or key[:3] != "UV_"}
    environment |= {variable: settings[key] for key, variable in _VARIABLES.items() if key in settings}
    if "proxy" in settings:
        environment |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), settings["proxy"])
    environment["MACOSX_DEPLOYMENT_TARGET"] = "14.0"
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-config", "--no-python-downloads"]
    command += ["--python", sys.executable, "--no-deps", "--index-strategy", "unsafe-best-match"]
    command += [f"--find-links={link}" for link in settings.get("find-links", "").split()]
    command += [f"--allow-insecure-host={host}" for host in settings.get("trusted-host", "").split()]
    return command + ["--no-index"] * ("no-index" in settings), environment


def problems(pins: Path, pythons: list[str]) -> list[str]:
    """Return uv's complaint for each platform, and each of `pythons`, on which the file `pins` does not resolve."""
    command, environment = _uv(pip_settings())

    def resolve(platform: str, python: str) -> str | None:
        built = [f"--no-binary={name}" for name in (*PURE_PYTHON, *COMPILED.get(platform, ()))]
        target = ["--python-platform", PLATFORMS[platform], "--python-version", python, "--only-binary=:all:", *built]
        done = subprocess.run([*command, *target, pins], capture_output=True, text=True, env=environment, timeout=600)
        return f"{platform}, Python {python}:\n{done.stderr.strip()}" if done.returncode else None

    with ThreadPoolExecutor(4) as pool:
        return list(filter(None, pool.map(lambda target: resolve(*target), product(PLATFORMS, pythons))))


def main() -> None:
    """Exit with 1 if a pin does not resolve somewhere."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pins", nargs="?", type=Path, default=Path("constraints.txt"))
    parser.add_argument("--python", action="append", choices=PYTHONS, help="check only this version")
    arguments = parser.parse_args()
    pythons = arguments.python or list(PYTHONS)
    if found := problems(arguments.pins, pythons):
        sys.exit("\n\n".join(found))
    print(f"Every pin resolves on {', '.join(PLATFORMS)}, for Python {', '.join(pythons)}.")


if __name__ == "__main__":
    main()
