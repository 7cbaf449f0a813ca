"""Means and standard deviations of the summaries of runs that differ only in their seed."""

import statistics
from collections.abc import Sequence
from typing import Any

_AVERAGED = ("rounds", "best_round", "seconds", "val", "test", "graph", "bytes", "clients")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def mean(values: Sequence[Any]) -> Any:
    """Return the mean of the `values` that are not None. Dicts are averaged key by key.

    The mean of integers is rounded, so counts stay whole. Of values that are not numbers, the first is returned.
    """
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        keys = dict.fromkeys(key for value in known for key in value)
        return {key: mean([value.get(key) for value in known]) for key in keys}
    if known and all(map(_is_number, known)):
        average = statistics.fmean(known)
        return round(average) if all(isinstance(value, int) for value in known) else average
    return next(iter(known), None)


def deviation(values: Sequence[Any]) -> Any:
    """Return the sample standard deviation of `values`, or None for fewer than two numbers.

    Dicts are taken key by key.
    """
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        keys = dict.fromkeys(key for value in known for key in value if not isinstance(value[key], list | str))
        return {key: deviation([value.get(key) for value in known]) for key in keys}
    return float(statistics.stdev(known)) if len(known) > 1 and all(map(_is_number, known)) else None


def over_seeds(summaries: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Combine runs' `summaries`, given by seed, into one of the same shape whose figures are means.

    It also has `seeds`, the standard deviations in `spread`, and each seed's own figures in `runs`.
    """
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
    """Format a mean with its standard deviation, as in "0.812 ± 0.004".

    Args:
        value: The mean. None gives a dash.
        spread: The standard deviation, if there is one.
        sign: "+" to write the sign of a positive value too.
        like: For a difference of scores, the score whose notation it follows.
    """
    if value is None:
        return "\N{EN DASH}"
    form = ".3f" if abs(value) < 100 else ".0f"
    if 0 < abs(value if like is None else like) < 0.01:  # errors are in the user's units, and may be tiny
        form = ".2e"
    return f"{value:{sign}{form}}" + ("" if spread is None else f" \N{PLUS-MINUS SIGN} {spread:{form}}")
