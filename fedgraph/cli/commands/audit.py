import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedgraph.config.compose import Job
from fedgraph.errors import InputError
from fedgraph.exchange.privacy import ledger_file
from fedgraph.exchange.privacy.ledger_file import RunLedger
from fedgraph.graph.storage import MANIFEST, open_partition
from fedgraph.report import ledger
from fedgraph.report.console import printable
from fedgraph.settings import Settings, pick

FORMAT = 1

_UNUSED = ("resume", "overwrite", "init", "tensorboard")


class _Audit(Settings):
    """`out` is a state folder, as at the client."""

    run: str | None
    out: str | None
    client: str | None
    folder: str | None
    json: bool


def _accounts(path: Path, client: str | None) -> list[RunLedger]:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a simulated run, or a client's state folder (its out=).")
    accounts = ledger_file.load_all(path / ledger_file.FOLDER) or ledger.of_simulation(path / "clients")
    if not accounts and (path / MANIFEST).exists():
        raise InputError(f"{path} is a partition. Preview a run on it with folder={path}.")
    if not accounts:
        raise InputError(
            f"{path} holds no ledger. A simulated run has them, and a client's state folder once it has sent "
            "something. A server has none."
        )
    if client is not None and client not in (known := list(dict.fromkeys(one.client for one in accounts))):
        raise InputError(f"{path} has no ledger of {client}. Choose from {', '.join(known[:20])}.")
    return [one for one in accounts if client in (None, one.client)]


def _ledger_data(account: RunLedger) -> dict[str, Any]:
    entries = [
        {
            "kind": kind,
            "recipient": recipient or None,
            "nodes": ledger.told([entry]),
            "columns": sorted(entry.columns),
            "bytes": entry.bytes,
            "payloads": entry.payloads,
            "rounds": sorted(entry.rounds),
        }
        for (kind, recipient), entry in sorted(account.entries.items())
    ]
    totals = {"nodes_told": ledger.told(account.entries.values()), "bytes_to_peers": ledger.bytes_to_peers(account)}
    return {"client": account.client, "run": account.run, "nodes": account.own, **totals, "entries": entries}


def _ledger_text(accounts: list[RunLedger]) -> Iterator[str]:
    for account in accounts:
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(account.started))
        yield f"{account.client}, run {account.run or 'not known'}, from {began}"
        rows = [["kind", "to", "nodes", "bytes", "payloads", "rounds", "columns"]]
        for line in ledger.by_recipient(account):
            counts = (f"{count:,}" for count in (line.nodes, line.bytes, line.payloads))
            rows.append([line.kind, line.to, *counts, line.rounds, ", ".join(line.columns)])
        yield from ledger.table(rows, right=(2, 3, 4))
        told, sent = ledger.told(account.entries.values()), ledger.bytes_to_peers(account)
        yield f"  Its peers got {sent:,} bytes, about {told:,} of its {account.own:,} nodes.\n"
    if len(accounts) > 1 and len({account.client for account in accounts}) == 1:
        told = ledger.told(entry for account in accounts for entry in account.entries.values())
        yield f"Over these {len(accounts)} runs, peers were told about {told:,} nodes.\n"
    kinds = sorted({kind for account in accounts for kind, _ in account.entries})
    yield from (f"{kind}: {ledger.MEANINGS[kind]}" for kind in kinds if kind in ledger.MEANINGS)
    yield "Round 0 is the set-up, and the one after the last is the final evaluation."


def _preview(job: Job, audit: _Audit, folder: Path) -> Iterator[str]:
    # These take seconds to import, which showing a ledger does without.
    from fedgraph.federation.client.policy import Consent
    from fedgraph.federation.config import RunConfig
    from fedgraph.federation.model_file import CONFIG
    from fedgraph.report.run_folder import stored_config
    from fedgraph.runner.audit import preview

    config = job.config
    if audit.run is not None:
        if given := [key for key in ("experiment", *RunConfig.__dataclass_fields__) if job.mentions(key)]:
            raise InputError(f"run= gives the settings to preview, so leave out {given[0]}.")
        if (stored := stored_config(Path(audit.run).expanduser())) is None:
            raise InputError(f"{audit.run} holds no {CONFIG}. Give the folder of a run, or leave out run=.")
        config = config | stored
    partition, plan, told = open_partition(folder), pick(RunConfig, config), []
    if audit.out is not None:
        accounts = ledger_file.load_all(Path(audit.out).expanduser() / ledger_file.FOLDER)
        told = [entry.nodes for account in accounts for entry in account.entries.values()]
    found = preview(partition, pick(Consent, job.config), plan, ledger_file.distinct(told))
    if audit.json:
        items = [asdict(item) | {"to": item.to or None} for item in found.items]
        yield json.dumps({"format": FORMAT, "client": partition.name, **asdict(found), "items": items}, indent=2)
        return
    own = sum(nodes.own for nodes in partition.nodes.values())
    yield f"{partition.name} holds {own:,} nodes. With exchange={plan.exchange.name} it would send:"
    rows = [["to", "what", "when", "nodes, at most", "values, at most"]]
    for item in found.items:
        sizes = ("" if item.nodes is None else f"{item.nodes:,}", "" if item.bytes is None else ledger.size(item.bytes))
        rows.append([item.to or "server", item.what, item.when, *sizes])
    yield from ledger.table(rows, right=(3, 4))
    yield from found.notes
    yield from (f"The client would refuse this run: {why}." for why in found.refusals)
    outcome = "The run would go on without some nodes" if plan.exchange.skips else "The run may stop"
    yield from (f"{outcome}: {why}." for why in found.obstacles)
    if not found.refusals and not found.obstacles:
        yield "The client would accept this run."


def run(job: Job) -> None:
    audit = pick(_Audit, job.config)
    if unused := [key for key in (*_UNUSED, *(["client"] if audit.folder else [])) if job.mentions(key)]:
        raise InputError(f"This audit does not use {unused[0]}. Leave it out.")
    if audit.folder is not None:
        folder = Path(audit.folder).expanduser()
        if not (folder / MANIFEST).exists() and any((folder / name).is_dir() for name in ("clients", "ledger")):
            raise InputError(f"folder= takes a partition. Show the ledgers in {folder} with run={folder}.")
        lines = list(_preview(job, audit, folder))
    elif (audit.run is None) == (audit.out is None):
        raise InputError(
            "Give run= (a simulated run, or a client's state folder) to see what was sent, "
            "or folder= (a partition) to preview a run."
        )
    elif unused := sorted(job.given - {"run", "out", "client", "json"}):
        raise InputError(f"{unused[0]} is for a preview, which needs folder=, the client's partition.")
    else:
        accounts = _accounts(Path(audit.run or audit.out or "").expanduser(), audit.client)
        data = {"format": FORMAT, "ledgers": list(map(_ledger_data, accounts))} if audit.json else None
        lines = [json.dumps(data, indent=2)] if data else list(_ledger_text(accounts))
    print(printable("\n".join(lines)))
