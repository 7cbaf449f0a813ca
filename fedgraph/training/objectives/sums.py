"""What a client reports of its held-out examples: totals that add up, and histograms that join."""

import numpy as np

from fedgraph.training.objectives import histograms

Sums = dict[str, np.ndarray]

# Low enough that no total over the clients overflows.
_LARGEST_REAL = 1e200


def add_sums(parts: list[Sums]) -> Sums:
    return {
        name: np.concatenate([part[name] for part in parts])
        if name in histograms.KEYS
        else np.sum([part[name] for part in parts], axis=0)
        for name in parts[0]
    }


def flaw(sums: Sums, empty: Sums) -> str | None:
    """Why one client's sums cannot be pooled with `empty`, if they cannot. Any others give finite scores."""
    if sums.keys() != empty.keys():
        return "have the wrong shape"
    for name, array in sums.items():
        if array.dtype != empty[name].dtype or (name != histograms.SCORES and array.shape != empty[name].shape):
            return "have the wrong shape"
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            return "hold NaN or infinity"
        largest = _LARGEST_REAL if array.dtype.kind == "f" else histograms.MOST_EXAMPLES
        if name != histograms.SCORES and (array.min() < 0 or array.max() > largest):
            return "hold a negative or impossibly large total"
    if histograms.SCORES in sums and not histograms.is_whole(sums):
        return "hold a histogram that does not fit its counts"
    return None
