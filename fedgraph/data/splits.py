"""Splits into training, validation and test parts, as flags."""

from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from fedgraph.graph.schema import SPLITS
from fedgraph.kernels.hashing import combine, shuffled, stream
from fedgraph.settings import NonNegative


def _whole(shares: tuple[float, ...]) -> tuple[float, ...]:
    if len(shares) != 3 or shares[0] == 0 or sum(shares) > 1 + 1e-9:
        raise ValueError("give the shares [train,val,test], with some to train on and a sum of at most 1")
    return shares


Shares = Annotated[tuple[NonNegative, ...], AfterValidator(_whole)]
DEFAULT_SHARES = (0.6, 0.2, 0.2)
EVENT_SHARES = (0.7, 0.15, 0.15)  # of edges that are split by time

# The flags that users' names of parts stand for.
PARTS = {
    **dict.fromkeys(("train", "training"), SPLITS["train"]),
    **dict.fromkeys(("val", "valid", "validation", "dev"), SPLITS["val"]),
    **dict.fromkeys(("test", "testing"), SPLITS["test"]),
    **dict.fromkeys(("none", "unlabeled", "unlabelled", "predict"), 0),
}


def labelled(labels: np.ndarray) -> np.ndarray:
    return labels >= 0 if labels.ndim == 1 else ~np.isnan(labels).all(axis=1)


def no_labels(like: np.ndarray, count: int) -> np.ndarray:
    return np.full((count, *like.shape[1:]), -1 if like.ndim == 1 else np.nan, like.dtype)


def random_split(keys: np.ndarray, shares: tuple[float, ...], seed: int) -> np.ndarray:
    """Split flags for `keys`. Each depends on its own key alone, so owners who split apart agree."""
    uniform = combine(keys, stream("split", seed)).view(np.uint64) / 2.0**64
    return _flags(np.searchsorted(np.cumsum(shares), uniform, side="right"))


def exact_split(keys: np.ndarray, shares: tuple[float, ...], seed: int) -> np.ndarray:
    """Split flags in the given shares to the nearest node, for one who holds all the keys."""
    ranks = np.argsort(shuffled(keys, stream("split", seed)))
    return _flags(np.searchsorted(np.cumsum(shares) * len(keys), ranks + 0.5))


def time_cuts(times: np.ndarray, shares: tuple[float, ...]) -> tuple[float, float, float]:
    """The last times of three parts with these shares. There must be a time, and equal times stay together."""
    ordered = np.sort(times)
    places = np.round(np.cumsum(shares) * len(ordered)).astype(int) - 1
    train, val, test = ordered[places.clip(0, len(ordered) - 1)].tolist()
    # Whatever is later than all of these is for testing too.
    return train, val, test if sum(shares) < 1 - 1e-9 else float(np.finfo(np.float64).max)


def time_split(times: np.ndarray, cuts: tuple[float, ...]) -> np.ndarray:
    """Split flags by time. `cuts` are the last times of the training, validation and test parts."""
    return _flags(np.searchsorted(cuts, times))


def _flags(parts: np.ndarray) -> np.ndarray:
    return np.array([*SPLITS.values(), 0], np.uint8)[parts]
