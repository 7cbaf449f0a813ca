"""The rule by which a column of numbers becomes a label of two classes, as in `data.label_rule={below:0}`."""

import operator
from typing import Any

import numpy as np
from pydantic import model_validator

from fedgraph.settings import Settings

CLASSES = ("0", "1")

_COMPARISONS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}


class LabelRule(Settings):
    """Bounds on a number. A row whose number is within all of them has the class `1`, and any other the class `0`.

    Attributes:
        above: The number is greater than this.
        at_least: The number is this or greater.
        below: The number is less than this.
        at_most: The number is this or less.
    """

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _require_bounds(cls, given: Any) -> Any:
        named = isinstance(given, dict) and given.keys() <= _COMPARISONS.keys()
        if not named or all(bound is None for bound in given.values()):
            raise ValueError("a rule needs above, at_least, below or at_most, as in {below:0}")
        return given

    @property
    def _bounds(self) -> dict[str, float]:
        return {name: bound for name, bound in vars(self).items() if bound is not None}

    def __str__(self) -> str:
        return " and ".join(f"{name.replace('_', ' ')} {bound:.15g}" for name, bound in self._bounds.items())

    def classes(self, numbers: np.ndarray) -> np.ndarray:
        """Return each row's class as int64, with -1 where its number is missing.

        Args:
            numbers: float64 [rows], with NaN where missing.
        """
        within = np.all([_COMPARISONS[name](numbers, bound) for name, bound in self._bounds.items()], axis=0)
        return np.where(np.isnan(numbers), -1, within)
