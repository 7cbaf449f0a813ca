"""What a round cost and what went wrong in it, in the form of `metrics.jsonl`."""

from collections.abc import Iterable
from typing import Any

from fedgraph.federation.messages import RoundStats

Account = dict[str, Any]

# A client's counts, by the section and the name under which they are reported.
_COUNTS = {
    "exchange_bytes": ("bytes", "exchange"),
    "calls": ("calls", "peer"),
    "direct_calls": ("calls", "direct"),
    "training_seconds": ("client_seconds", "training"),
    "evaluation_seconds": ("client_seconds", "evaluation"),
    "waiting_seconds": ("client_seconds", "waiting"),
    "retries": ("faults", "retries"),
    "direct_failures": ("faults", "direct_failures"),
    "lost_states": ("faults", "lost_states"),
    "late_pushes": ("faults", "late_pushes"),
    "dropped_pushes": ("faults", "dropped_pushes"),
}
_SECONDS = {name for name in _COUNTS if name.endswith("_seconds")}
_PACKED = {"packed_batches", *(f"packed_{kind}{end}" for kind in ("node", "edge", "graph") for end in ("s", "_slots"))}


def combine(first: Account, second: Account) -> Account:
    """Return the sum of two accounts: numbers add up, lists and sections join, and a later string replaces an earlier.

    Args:
        first: The earlier account.
        second: The later one.
    """
    total = dict(first)
    for key, value in second.items():
        if key not in total or isinstance(value, str):
            total[key] = value
        else:
            total[key] = combine(total[key], value) if isinstance(value, dict) else total[key] + value
    return total


def of_clients(stats: Iterable[RoundStats]) -> Account:
    """Return what some clients' rounds add to an account. Counts that the server does not know are left out.

    Args:
        stats: Each client's own account of the round.
    """
    totals: dict[str, float] = {}
    for own in stats:
        for name, count in own.counts.items():
            totals[name] = totals.get(name, 0) + (count if name in _SECONDS else int(count))
    account: Account = {}
    for name, total in totals.items():
        if name.startswith("skipped/"):
            account = combine(account, {"faults": {"skipped_nodes": {name.removeprefix("skipped/"): total}}})
        elif name in _PACKED:
            account = combine(account, {"packed": {name.removeprefix("packed_"): total}})
        elif name in _COUNTS:
            section, key = _COUNTS[name]
            account = combine(account, {section: {key: total}})
    return account


def of_faults(kind: str, reasons: dict[str, str]) -> Account:
    """Return an account of the clients that something went wrong with. It is empty if there are none.

    Args:
        kind: "missed" or "dropped".
        reasons: Why, by client.
    """
    return {"faults": {kind: reasons}} if reasons else {}


def for_summary(account: Account, round_number: int) -> Account:
    """Return a round's account in the form of the run's totals, which give a client's faults by round, not by reason.

    Args:
        account: The round's.
        round_number: The round.
    """
    faults = dict(account.get("faults", {}))
    for kind in ("missed", "dropped"):
        if kind in faults:
            faults[kind] = {name: [round_number] for name in faults[kind]}
    return {**account, "faults": faults}
