"""Running a SuperLink or a SuperNode as a child process that listens on loopback only."""

import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedgraph.files import write_file

LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 3
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass(frozen=True)
class Program:
    """One of Flower's programs, running as a child process.

    Attributes:
        name: Its command, such as `flower-superlink`.
        address: The HOST:PORT of its API.
        secret: Its SuperExec secret. Only the holder can take the program's tasks.
        process: The child process.
        log: The file that gets its output.
    """

    name: str
    address: str
    secret: bytes
    process: subprocess.Popen[bytes]
    log: Path

    def exit_reason(self) -> str | None:
        """Return its exit status and last lines of output, or None while it runs."""
        if (status := self.process.poll()) is None:
            return None
        lines = _COLOUR.sub("", self.log.read_text(errors="replace")).splitlines()
        errors = [line.strip() for line in lines if line.strip() and not line.startswith(("INFO", "WARNING"))]
        return f"{self.name} exited with status {status}. {' '.join(errors[-6:])[-1000:]}".strip()


@contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a temporary folder that only this user can read, for a program's keys and state."""
    with tempfile.TemporaryDirectory(prefix="fedgraph-flower-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def running(name: str, arguments: Sequence[str], folder: Path, extra: Mapping[str, str]) -> Iterator[Program]:
    """Start one of Flower's programs, and stop it when the `with` block ends.

    Args:
        name: Its command.
        arguments: Its arguments, apart from the address, the isolation mode and the secret.
        folder: Its home, which is removed if this process dies.
        extra: Environment variables to add. It inherits no other proxy, and no other setting of Flower's.
    """
    with socket.socket() as probe:  # finds a free port
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    secret = secrets.token_bytes(32)
    log = folder / "log"
    write_file(folder / "secret", secret, mode=0o600, sync=False)
    command = [sys.executable, "-P", str(Path(__file__).with_name("tether.py")), str(folder), name, *arguments]
    command += [f"--host={LOOPBACK}", f"--port={port}", "--isolation=process"]
    command += [f"--superexec-auth-secret-file={folder / 'secret'}"]
    environment = {key: value for key, value in os.environ.items() if not re.search(r"(?i)^flwr_|_proxy$", key)}
    environment |= {
        "FLWR_HOME": str(folder),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_LOG_LEVEL": "WARNING",
        **extra,
    }
    with log.open("wb") as file:
        # In a session of its own, Ctrl-C reaches the parent alone, which then stops things in order.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    with process:
        try:
            yield Program(name, f"{LOOPBACK}:{port}", secret, process, log)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
