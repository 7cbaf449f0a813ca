"""What the kernels do, in torch's own operations: sums and maxima over edges, and dropout's mask. A GPU runs these.

They keep the kernels' promise that no row of features is held for each edge. None of them reads a value back from the
device, so the host never waits for one. They run on any device, which lets the tests compare them with the kernels.

On a GPU, `contract` and `softmax` add in no fixed order, so their last bits can differ between runs.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

Place = Literal["source", "edge", "target"]

_FEWEST_AT_ONCE = 2**20  # numbers in a run of edges, below which launching its operations costs more than they do


@dataclass(frozen=True, eq=False)
class DeviceCSR:
    """A copy of a `CSR` as tensors. Whatever else an operation needs is derived on the device, on first use.

    Attributes:
        indptr: [rows + 1] offsets.
        indices: [entries] columns, of the same type.
        width: The number of columns.
    """

    indptr: Tensor
    indices: Tensor
    width: int

    @cached_property
    def counts(self) -> Tensor:
        """[rows] int64: each row's number of entries."""
        return self.indptr.diff().long()

    @cached_property
    def rows(self) -> Tensor:
        """[entries] int64: each entry's row."""
        return torch.repeat_interleave(self.counts, output_size=len(self.indices))

    @cached_property
    def columns(self) -> Tensor:
        """[entries] int64: each entry's column."""
        return self.indices.long()

    @cached_property
    def transpose(self) -> tuple["DeviceCSR", Tensor]:
        """The transposed matrix, and the position that each of its entries has in this one."""
        columns, order = self.indices.sort(stable=True)
        indptr = torch.searchsorted(columns, torch.arange(self.width + 1, dtype=columns.dtype, device=columns.device))
        return DeviceCSR(indptr.to(columns.dtype), self.rows[order].to(columns.dtype), len(self.counts)), order

    def per_edge(self, x: Tensor, place: Place, edges: slice = slice(None)) -> Tensor:
        """Gather a row for each of some edges.

        Args:
            x: The rows to gather from.
            place: What they stand for.
            edges: Which edges.
        """
        return x[edges] if place == "edge" else x.index_select(0, self._ends(place)[edges])

    def multiply(self, values: Tensor | None, mean: bool, x: Tensor, transposed: bool) -> Tensor:
        """Multiply the matrix by dense rows, without autograd.

        `embedding_bag` gathers and sums in one pass, in the order of the edges. Unlike torch's sparse tensors, it takes
        unsorted and repeated columns, and unlike `index_add_` it gives the same bits in every run on a GPU.

        Args:
            values: The entries' values, of the type of `x`, or None for ones.
            mean: Whether to divide each row of the matrix by its number of entries.
            x: The dense rows.
            transposed: Whether to multiply by the transpose.
        """
        if not len(self.indices) or not x.shape[1]:
            return x.new_zeros(self.width if transposed else len(self.counts), x.shape[1])
        divisors = self.counts.clamp(min=1).unsqueeze(1) if mean else None
        if transposed:
            matrix, order = self.transpose
            scaled = x if divisors is None else x / divisors
            return matrix.multiply(None if values is None else values[order], False, scaled, False)
        rows = x.detach().contiguous()
        weights = None if values is None else values.detach().contiguous()
        sums = embedding_bag(
            self.indices, rows, self.indptr, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
        return sums if divisors is None else sums.div_(divisors)

    def multiply_heads(self, out: Tensor, values: Tensor, x: Tensor, transposed: bool) -> None:
        """Add a product for each head of attention to `out`, without autograd.

        Args:
            out: Receives the sums, in rows of [heads, width].
            values: [entries, heads] values.
            x: The dense rows, each of [heads, width].
            transposed: Whether to multiply by the transpose.
        """
        for head in range(values.shape[1]):
            out[:, head] += self.multiply(values[:, head], False, x[:, head], transposed)

    def contract(self, out: Tensor, a: Tensor, b: Tensor | None, places: tuple[Place, ...]) -> None:
        """Compute `out += a * b` for every edge, without autograd.

        Args:
            out: Receives the sums. Rows broadcast, and are summed along the dimensions where it has 1.
            a: The first factor.
            b: The second factor, or None for 1.
            places: What the rows of those three stand for.
        """
        out_at, a_at, b_at = places
        given = [x for x in (out, a, b) if x is not None]
        shape = torch.broadcast_shapes(*(x.shape[1:] for x in given))
        for edges in self._runs(math.prod(shape), max(x.numel() for x in given)):
            terms = self.per_edge(a, a_at, edges)
            if b is not None:
                terms = terms * self.per_edge(b, b_at, edges)
            terms = terms.expand(len(terms), *shape).sum_to_size(len(terms), *out.shape[1:])
            if out_at == "edge":
                out[edges] += terms
            else:
                out.index_add_(0, self._ends(out_at)[edges], terms)

    def best_edges(self, messages: Callable[[slice], Tensor], width: int, largest: bool) -> Tensor:
        """Return [rows, width]: the first edge with each row's extreme message, or with NaN. Empty rows are arbitrary.

        Args:
            messages: Gives the [edges, width] messages of a run of edges. It is called twice for each run.
            width: The numbers in a message.
            largest: Whether the maximum is wanted, and not the minimum.
        """
        count = len(self.indices)
        best = self.counts.new_full((len(self.counts), width), count)
        peaks = best.new_full(best.shape, -math.inf if largest else math.inf, dtype=torch.float64)
        runs = [(edges, self.rows[edges, None].expand(-1, width)) for edges in self._runs(width, best.numel())]
        for edges, rows in runs:
            peaks.scatter_reduce_(0, rows, messages(edges).double(), "amax" if largest else "amin")
        for edges, rows in runs:
            found = messages(edges)
            winning = (found == peaks.gather(0, rows)) | found.isnan()
            numbers = torch.arange(edges.start, edges.stop, device=best.device).unsqueeze(1)
            best.scatter_reduce_(0, rows, numbers.where(winning, count), "amin")
        return best

    def softmax(self, scores: Tensor) -> Tensor:
        """Normalise [edges, heads] `scores` over each row's edges, without autograd."""
        totals = scores.new_zeros(len(self.counts), scores.shape[1])
        peaks = totals.scatter_reduce(0, self.rows[:, None].expand_as(scores), scores, "amax", include_self=False)
        powers = self.per_edge(peaks.neg_(), "target").add_(scores).exp_()
        return powers.div_(self.per_edge(totals.index_add_(0, self.rows, powers), "target"))

    def _ends(self, place: Place) -> Tensor:
        return self.columns if place == "source" else self.rows

    def _runs(self, width: int, room: int) -> Iterator[slice]:
        """Cut the edges into runs whose rows of `width` numbers fit in `room`, the size of a tensor that exists."""
        size = max(1, max(room, _FEWEST_AT_ONCE) // max(width, 1))
        return (slice(start, min(start + size, len(self.indices))) for start in range(0, len(self.indices), size))


def _signed(value: int, bits: int) -> int:
    """The signed integer with the bits of an unsigned one. Torch has no shifts or products of unsigned words."""
    return value - 2**bits * (value >> (bits - 1))


def _xor_shifted_(x: Tensor, shift: int) -> Tensor:
    """`x ^= x >> shift` for words without a sign."""
    return x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (8 * x.element_size() - shift) - 1))


def dropout_mask(keys: Tensor, seed: int, rate: float, width: int) -> Tensor:
    """Return [rows, width] bool: the entries that dropout keeps, bit for bit those of `kernels.draws.drop`.

    Args:
        keys: [rows] int64 keys, on the device where the mask is wanted.
        seed: A seed from `stream`.
        rate: The probability of a zero.
        width: The entries in a row.
    """
    base = keys ^ _signed(seed, 64)
    _xor_shifted_(base, 30).mul_(_signed(0xBF58476D1CE4E5B9, 64))
    _xor_shifted_(base, 27).mul_(_signed(0x94D049BB133111EB, 64))
    _xor_shifted_(base, 31)
    low, high = base.int().unsqueeze(1), (base >> 32).int().unsqueeze(1)
    bits = low + torch.arange(width, dtype=torch.int32, device=keys.device).mul_(_signed(0x9E3779B9, 32))
    _xor_shifted_(bits, 16).mul_(_signed(0x85EBCA6B, 32))
    _xor_shifted_(bits, 13).bitwise_xor_(high).mul_(_signed(0xC2B2AE35, 32))
    _xor_shifted_(bits, 16).mul_(_signed(0x85EBCA6B, 32))
    # With the sign bit flipped, signed words compare as the unsigned ones did.
    return bits.bitwise_xor_(-(2**31)) >= int(rate * 2.0**32) - 2**31
