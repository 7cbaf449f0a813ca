"""Comparing the share of rows that a model of two classes flags with the share that it flagged in training."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fedgraph.data.drift.findings import DriftFinding, too_few, too_many
from fedgraph.data.drift.profile import AlertCounts, LabelCounts, Profile, added
from fedgraph.data.drift.rows import EVERYONE

# The least factor that is warned of, and the least that is gross. A rise is measured in odds, as a rate stops at 1.
_FACTOR = (4.0, 10.0)
_FEWEST_ALERTS = 5  # in training, for their rate to mean anything
_DOUBT = 3  # alerts: what a count may be off by, however small it is


class _Expected(NamedTuple):
    """The lowest and the highest alert rate that the training data can have had, and whether that is certain."""

    low: float
    high: float
    certain: bool = True


def check_own_alerts(
    owner: str, found: AlertCounts, profile: Profile, val: Mapping[str, Any], positive: int
) -> list[DriftFinding]:
    """Compare a deployed client's alert rate with its own at the end of training.

    Args:
        owner: The client's name.
        found: What it has flagged now.
        profile: Its figures. If it missed the end of training, they give an estimate, which only warns.
        val: The model's validation scores.
        positive: The index of the class that is flagged.
    """
    if profile.alerts is not None and profile.alerts.rows:
        flagged, rows = profile.alerts
        expected = _Expected(flagged / rows * (flagged >= _FEWEST_ALERTS), (flagged + _DOUBT) / rows)
    else:
        total = added(profile.labels.values())
        expected = _expected(total, total, val, positive)._replace(certain=False)
    return list(_compare(owner, found, expected))


def check_alerts(
    found: Mapping[str, AlertCounts], profile: Profile, val: Mapping[str, Any], positive: int
) -> list[DriftFinding]:
    """Compare each owner's alert rate, or else that of all together, with what the training labels and `val` imply.

    Args:
        found: What was flagged now, by owner.
        profile: The figures of all the run's clients.
        val: The model's validation scores.
        positive: The index of the class that is flagged.
    """
    total = added(profile.labels.values())
    known = {owner: counts for owner, counts in found.items() if owner != EVERYONE and owner in profile.labels}
    findings = [
        finding
        for owner, counts in known.items()
        for finding in _compare(owner, counts, _expected(profile.labels[owner], total, val, positive))
    ]
    if known and len(known) < len(profile.labels):  # some owners' rows are not here, so the total would differ
        return findings
    if any(finding.gross for finding in findings):
        return findings
    together = AlertCounts(sum(one.flagged for one in found.values()), sum(one.rows for one in found.values()))
    expected = _expected(total, total, val, positive)
    if total is None:  # the validation rows may be unlike those without a label
        expected = expected._replace(certain=not 0 < together.flagged < 0.9 * together.rows)
    names = sorted(set(found) - {EVERYONE})
    overall = list(_compare(", ".join(names) if len(names) <= 10 else EVERYONE, together, expected))
    return overall or findings


def _expected(own: LabelCounts | None, total: LabelCounts | None, val: Mapping[str, Any], positive: int) -> _Expected:
    """Bounds on the rate among the examples `own`, however the model's errors on `total` are spread over the owners."""
    val_positives = val["positives"]
    val_negatives = val["examples"] - val_positives
    if own is None or total is None:
        first, second = (val_negatives, val_positives) if positive else (val_positives, val_negatives)
        own = total = LabelCounts(first, second, 0)
    if not val_positives or not val_negatives or not sum(own):
        return _Expected(0, 1)
    val_hits = val["recall"] * val_positives
    val_false = val["alerts"] - val_hits
    positives, negatives = total[positive], total[1 - positive]
    missed = positives * (1 - val_hits / val_positives)
    false_at_least = negatives * max(val_false - _DOUBT, 0) / val_negatives
    false_at_most = negatives * (val_false + _DOUBT) / val_negatives
    own_positives, own_negatives = own[positive], own[1 - positive]
    low = max(own_positives - missed, 0) + max(false_at_least - (negatives - own_negatives), 0)
    high = own_positives + min(own_negatives, false_at_most) + max(own.unlabelled, 0)
    return _Expected(low / sum(own) * (val["alerts"] >= _FEWEST_ALERTS), high / sum(own))


def _odds(rate: float) -> float:
    return rate / max(1 - rate, 1e-9)


def _compare(owner: str, found: AlertCounts, expected: _Expected) -> Iterator[DriftFinding]:
    flagged, rows = found
    low, high, certain = expected
    if not rows:
        return
    mild, gross = _FACTOR
    rate = flagged / rows
    subject = "The alert rate" if owner == EVERYONE else f"The alert rate at {owner}"
    figures = f"{flagged:,} of {rows:,} rows are flagged, against about"
    if mild * rate <= low and too_few(flagged, rows, low):
        collapsed = gross * rate <= low
        what = f"{subject} has {'collapsed' if collapsed else 'fallen'}"
        yield DriftFinding(what, f"{figures} {low:.2%} in training", collapsed and certain)
    elif high < 1 and _odds(rate) >= mild * _odds(high) and too_many(flagged, rows, high):
        soared = _odds(rate) >= gross * _odds(high)
        what = f"{subject} has {'soared' if soared else 'risen'}"
        yield DriftFinding(what, f"{figures} {high:.2%} in training", soared and certain)
