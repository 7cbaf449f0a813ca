"""Many clients, a long run and a slow network, on the demo graph. Prints its table for docs/performance.md.

    python benchmarks/federation.py

All traffic stays on loopback. The slow network is a forwarder that holds every segment for 25 ms each way.

Resident memory is read after a fifth of the run and near its end. The added latency is per round trip to the server, so
a relayed RPC pays it twice.

With 100 clients, a round makes thousands of small RPCs.
"""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

CLIENTS, DEADLINE = 8, 3600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def delayed(port: int, seconds: float) -> int:
    """A port that forwards to `port`, with this round-trip time."""

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                asyncio.get_running_loop().call_later(seconds / 2, writer.write, data)
        await asyncio.sleep(seconds)
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async def serve() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", near)).serve_forever()

    near = free_port()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    return near


@contextmanager
def fedgraph(folder: Path, *arguments: str) -> Iterator[psutil.Popen]:
    process = psutil.Popen([sys.executable, "-m", "fedgraph", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    try:
        yield process
        if process.wait(DEADLINE):
            raise SystemExit(f"fedgraph {' '.join(arguments)} failed")
    finally:
        if process.poll() is None:
            process.kill()


def measure(name: str, run: Path, processes: list[psutil.Popen], rounds: int) -> None:
    """Memory is taken a fifth of the way in and near the end. The rate leaves out the first fifth."""
    memory, deadline, metrics = [], time.monotonic() + DEADLINE, run / "metrics.jsonl"
    for mark in (rounds // 5, rounds - max(3, rounds // 50)):
        while not metrics.exists() or metrics.read_bytes().count(b"\n") < mark:
            if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
                raise SystemExit(f"{name}: the run ended early or is stuck")
            time.sleep(0.2)
        memory.append([process.memory_info().rss / 1e6 for process in processes])
    lines = [json.loads(line) for line in metrics.read_text().split("\n")[rounds // 5 : -1]]
    server, clients = (
        " → ".join(f"{max(at[part], default=0):.0f}" for at in memory) for part in (slice(1), slice(1, None))
    )
    rate = 1 / statistics.mean(line["seconds"] for line in lines)
    print(f"| {name} | {rounds} | {rate:.2f} | {server} | {clients if len(processes) > 1 else ''} |", flush=True)


def deployed(folder: Path, trainer: str, rounds: int, round_trip: float) -> None:
    port, out = free_port(), f"{trainer}-{round_trip}"
    dialled = delayed(port, round_trip) if round_trip else port
    commands = [("server", f"address=127.0.0.1:{port}", f"trainer={trainer}", f"rounds={rounds}", f"out={out}")]
    commands += [
        ("client", f"address=127.0.0.1:{dialled}", f"folder=parts/client-{i}", "allow=features") for i in range(CLIENTS)
    ]
    with ExitStack() as stack:
        processes = [stack.enter_context(fedgraph(folder, *command, "certs=certs")) for command in commands]
        measure(f"{CLIENTS} processes, `{trainer}`, {1000 * round_trip:.0f} ms added", folder / out, processes, rounds)


def main() -> None:
    print("| run | rounds | rounds a second | server MB | largest client MB |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder, names = Path(scratch), ",".join(f"client-{i}" for i in range(CLIENTS))
        with fedgraph(folder, "simulate", "clients=100", "rounds=15", "out=many") as process:
            measure("100 simulated clients, `neighbor`", folder / "many", [process], 15)
        with (
            fedgraph(folder, "partition", f"clients={CLIENTS}"),
            fedgraph(folder, "certs", f"names=[{names}]", "hosts=[127.0.0.1]"),
        ):
            pass
        deployed(folder, "neighbor", 500, 0)
        deployed(folder, "neighbor", 50, 0.05)
        deployed(folder, "full_batch", 50, 0)
        deployed(folder, "full_batch", 50, 0.05)


if __name__ == "__main__":
    main()
