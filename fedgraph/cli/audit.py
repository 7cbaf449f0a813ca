"""The output of `fedgraph audit`: ledgers or the preview of a run, as text tables or JSON."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from fedgraph.config.compose import Job
from fedgraph.exchange.privacy.ledger_file import RunLedger
from fedgraph.report import ledger
from fedgraph.report.console import printable
from fedgraph.runner.audit import AuditConfig, audit_config, load_ledgers

FORMAT = 1


def print_audit(job: Job) -> None:
    """Print what clients sent, or, if `job` has `folder=`, what a run would send from that partition."""
    config = audit_config(job)
    if config.folder is not None:
        text = "\n".join(_preview_lines(job, config))
    elif config.json:
        text = json.dumps({"format": FORMAT, "ledgers": list(map(_ledger_json, load_ledgers(config)))}, indent=2)
    else:
        text = "\n".join(_ledger_lines(load_ledgers(config)))
    print(printable(text))


def _ledger_json(run: RunLedger) -> dict[str, Any]:
    entries = [
        {
            "kind": kind,
            "recipient": recipient or None,
            "nodes": ledger.count_nodes([entry]),
            "edges": ledger.count_edges(run, [entry]),
            "columns": sorted(entry.columns),
            "bytes": entry.bytes,
            "payloads": entry.payloads,
            "rounds": sorted(entry.rounds),
        }
        for (kind, recipient), entry in sorted(run.entries.items())
    ]
    totals = {"nodes_told": ledger.count_nodes(run.entries.values()), "bytes_to_peers": ledger.bytes_to_peers(run)}
    return {"client": run.client, "run": run.run, "nodes": run.own, **totals, "entries": entries}


def _count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def _ledger_lines(runs: list[RunLedger]) -> Iterator[str]:
    for run in runs:
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        yield f"{run.client}, run {run.run or 'not known'}, from {began}"
        rows = [["kind", "to", "nodes", "bytes", "payloads", "edges", "rounds", "columns"]]
        for line in ledger.by_recipient(run):
            counts = (_count(count) for count in (line.nodes, line.bytes, line.payloads, line.edges))
            rows.append([line.kind, line.to, *counts, line.rounds, ", ".join(line.columns)])
        yield from ledger.table(rows, right=(2, 3, 4, 5))
        told = ledger.count_nodes(run.entries.values())
        yield f"  Its peers got {ledger.bytes_to_peers(run):,} bytes, about {told:,} of its {run.own:,} nodes.\n"
    if len(runs) > 1 and len({run.client for run in runs}) == 1:
        told = ledger.count_nodes(entry for run in runs for entry in run.entries.values())
        yield f"Over these {len(runs)} runs, peers were told about {told:,} nodes.\n"
    kinds = sorted({kind for run in runs for kind, _ in run.entries})
    yield from (f"{kind}: {ledger.MEANINGS[kind]}" for kind in kinds if kind in ledger.MEANINGS)
    yield "Round 0 is the set-up, and the one after the last is the final evaluation."


def _preview_lines(job: Job, config: AuditConfig) -> Iterator[str]:
    from fedgraph.runner.preview import preview_run  # takes seconds to import, which showing a ledger does without

    partition, exchange, preview = preview_run(job, config)
    if config.json:
        items = [asdict(item) | {"to": item.to or None} for item in preview.items]
        yield json.dumps({"format": FORMAT, "client": partition.name, **asdict(preview), "items": items}, indent=2)
        return
    own = sum(nodes.own for nodes in partition.nodes.values())
    yield f"{partition.name} holds {own:,} nodes. With exchange={exchange.name} it would send:"
    rows = [["to", "what", "when", "nodes, at most", "values, at most"]]
    for item in preview.items:
        sizes = ("" if item.nodes is None else f"{item.nodes:,}", "" if item.bytes is None else ledger.size(item.bytes))
        rows.append([item.to or "server", item.what, item.when, *sizes])
    yield from ledger.table(rows, right=(3, 4))
    yield from preview.notes
    yield from (f"The client would refuse this run: {why}." for why in preview.refusals)
    outcome = "The run would go on without some nodes" if exchange.skips else "The run may stop"
    yield from (f"{outcome}: {why}." for why in preview.obstacles)
    if not preview.refusals and not preview.obstacles:
        yield "The client would accept this run."
