"""The settings that a cell of a table tries. Every cell gets the same number, spread evenly over its own space."""

from collections.abc import Mapping, Sequence
from math import prod

_MOST_DRAWS = 10_000


def _primes(count: int) -> list[int]:
    found: list[int] = []
    candidate = 2
    while len(found) < count:
        found += [candidate] * all(candidate % prime for prime in found)
        candidate += 1
    return found


def _halton(index: int, base: int) -> float:
    return (index % base + _halton(index // base, base)) / base if index else 0.0


def trials(
    around: Mapping[str, float], among: Mapping[str, Sequence[str]], reach: float, budget: int
) -> list[dict[str, str]]:
    """Up to `budget` distinct settings, from Halton's sequence. The first has the values as they stand.

    `around` are numbers to vary on a logarithmic scale, and whole ones stay whole. `among` are lists of values, the
    first of which stands.
    """
    bases = _primes(len(around) + len(among))
    budget = budget if around else min(budget, prod(len(set(values)) for values in among.values()))
    found: list[dict[str, str]] = []
    for index in range(_MOST_DRAWS):
        trial = {}
        for (key, value), base in zip(around.items(), bases, strict=False):
            place = (_halton(index + 1, base) - 1 / base + 0.5) % 1
            drawn = float(f"{value * reach ** (2 * place - 1):.2g}") if index else value
            trial[key] = repr(max(1, round(drawn)) if isinstance(value, int) else drawn)
        for (key, values), base in zip(among.items(), bases[len(around) :], strict=True):
            trial[key] = values[int(_halton(index, base) * len(values) + 1e-9)]
        found += [trial] * (trial not in found)
        if len(found) == budget:
            break
    return found
