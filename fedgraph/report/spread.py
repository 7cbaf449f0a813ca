"""Several seeds' summaries as one."""

import statistics
from collections.abc import Sequence
from typing import Any

_AVERAGED = ("rounds", "best_round", "seconds", "val", "test", "graph", "bytes", "clients")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def mean(values: Sequence[Any]) -> Any:
    """Key by key, over the values that are known. Counts stay whole, and what is not a number is the first's."""
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        return {key: mean([one.get(key) for one in known]) for key in dict.fromkeys(k for one in known for k in one)}
    if known and all(map(_is_number, known)):
        return round(statistics.fmean(known)) if all(isinstance(one, int) for one in known) else statistics.fmean(known)
    return next(iter(known), None)


def deviation(values: Sequence[Any]) -> Any:
    """The sample standard deviation, key by key. None for fewer than two numbers."""
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        keys = dict.fromkeys(key for one in known for key in one if not isinstance(one[key], list | str))
        return {key: deviation([one.get(key) for one in known]) for key in keys}
    return float(statistics.stdev(known)) if len(known) > 1 and all(map(_is_number, known)) else None


def over_seeds(summaries: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Shaped like a summary, with means for figures. `spread` has their deviations, and `runs` each seed's own."""
    parts = [{key: summary[key] for key in _AVERAGED} for summary in summaries.values()]
    first = next(iter(summaries.values()))
    return {
        **{key: first[key] for key in ("format", "status", "metric", "estimate", "labels")},
        **mean(parts),
        "seeds": list(summaries),
        "spread": deviation(parts),
        "runs": [
            {"seed": seed, "out": summary["out"], **part}
            for (seed, summary), part in zip(summaries.items(), parts, strict=True)
        ],
    }


def with_spread(value: float | None, spread: float | None, sign: str = "", like: float | None = None) -> str:
    """Errors are in the user's units, and may be tiny. A difference is written as the score that it is `like`."""
    if value is None:
        return "\N{EN DASH}"
    form = ".2e" if 0 < abs(value if like is None else like) < 0.01 else ".3f" if abs(value) < 100 else ".0f"
    return f"{value:{sign}{form}}" + ("" if spread is None else f" \N{PLUS-MINUS SIGN} {spread:{form}}")
