"""Where pip is configured to look for packages."""

import ast
import subprocess
import sys

_SECTIONS = ("global", "install", ":env:")  # each overrides those before it


def pip_settings() -> dict[str, str]:
    """Return the options that `pip install` takes from its files and the environment, such as `index-url`."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.splitlines()
    listed = {key: ast.literal_eval(value) for key, _, value in (line.partition("=") for line in lines)}
    settings = {
        key.removeprefix(f"{section}."): value
        for section in _SECTIONS
        for key, value in listed.items()
        if key.startswith(f"{section}.") and value
    }
    if settings.get("no-index", "").lower() in ("0", "false", "no", "off"):
        del settings["no-index"]
    return settings
