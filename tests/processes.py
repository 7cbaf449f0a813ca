"""Real fedgraph processes on loopback, for tests. Each is ended by its id when the test is over."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.forked import Forked

REPOSITORY = Path(__file__).resolve().parent.parent
PLUGIN = f"plugins=[{REPOSITORY}/tests/plugin.py]"

_ENTRY_POINTS = [[str(REPOSITORY / name)] for name in ("server.py", "client.py")]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=180, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return result


def lines_of(run):
    path = Path(run) / "metrics.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def summary_of(run):
    return json.loads((Path(run) / "summary.json").read_text())


class Process:
    def __init__(self, command, log, **options):
        self.log, command = log, list(map(str, command))
        if sys.platform == "linux" and options.keys() == {"cwd"} and command[1:2] in _ENTRY_POINTS:
            self.popen = Forked(command[1], command[2:], log, options["cwd"])
            return
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT, **options
            )

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text, seconds=180):
        eventually(lambda: text in self.output or self.popen.poll() is not None, seconds, lambda: self.output)
        assert text in self.output, self.output

    def exits(self, status=0, seconds=240):
        eventually(lambda: self.popen.poll() is not None, seconds, lambda: self.output)
        assert self.popen.returncode == status, self.output
        return self.output

    def kill(self):
        self.popen.kill()
        self.popen.wait(30)


class Processes:
    """Starts processes in `folder`. Servers and clients share one address."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.address = f"127.0.0.1:{free_port()}"

    def start(self, *command, **options):
        log = self.folder / f"process-{len(self.started)}.log"
        self.started.append(Process(command, log, **{"cwd": self.folder, **options}))
        return self.started[-1]

    def server(self, *overrides, **options):
        return self.start(sys.executable, REPOSITORY / "server.py", f"address={self.address}", *overrides, **options)

    def client(self, folder, *overrides, **options):
        command = (sys.executable, REPOSITORY / "client.py", f"folder={folder}", f"address={self.address}")
        return self.start(*command, *overrides, **options)

    def close(self):
        for process in self.started:
            if process.popen.poll() is None:
                process.kill()
