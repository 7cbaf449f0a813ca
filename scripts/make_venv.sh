#!/bin/sh
# Makes .venv in the current folder with a Python that fedgraph runs on, unless it has one already.
# PYTHON names the interpreter. Without it, the first fit one on PATH, or of Homebrew, pyenv or uv, is taken.
set -eu

# Any Python can run this. It exits with the reason why it is unfit.
check='
import platform, sys, sysconfig
if not (3, 11) <= sys.version_info[:2] <= (3, 14):
    sys.exit("is Python " + platform.python_version())
if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("is not a standard build of CPython")
if sys.platform == "darwin" and platform.machine() != "arm64":
    sys.exit("is built for Intel processors")
if sys.platform == "darwin" and int(platform.mac_ver()[0].split(".")[0]) < 14:
    sys.exit("runs on macOS " + platform.mac_ver()[0])
if sys.platform not in ("linux", "darwin"):
    sys.exit("runs on " + sys.platform)
import importlib.util
if not importlib.util.find_spec(sys.argv[1]):
    sys.exit("lacks " + sys.argv[1] + ", which on Debian and Ubuntu is in the package python3-venv")
'

if .venv/bin/python -c "$check" pip 2>/dev/null; then
    exit 0
fi

if [ -n "${PYTHON:-}" ]; then
    set -- "$PYTHON"
else
    set -- python3 python3.11 python3.12 python3.13 python3.14 python \
        /opt/homebrew/bin/python3.1[1-4] \
        "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[1-4]*/bin/python3 \
        "${XDG_DATA_HOME:-${HOME:-}/.local/share}"/uv/python/cpython-3.1[1-4]*/bin/python3
fi

unfit=
for python; do
    command -v "$python" >/dev/null || continue
    if reason=$("$python" -c "$check" ensurepip 2>&1); then
        echo "Making .venv with $python ($("$python" --version))."
        exec "$python" -m venv --clear .venv
    fi
    unfit=${unfit:-"$python $(echo "$reason" | head -n 1)"}
done

cat >&2 <<END
fedgraph needs Python 3.11 to 3.14, on Linux, on WSL, or on macOS 14 or later with Apple silicon.
Here, ${unfit:-"$1 was not found"}.
Install a fit Python (python.org, brew install python@3.13, or uv python install 3.13) and run make again, with
PYTHON=/path/to/python if it is not on PATH. Or use Docker: see docs/docker.md.
END
exit 2
