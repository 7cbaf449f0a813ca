"""Dropout whose draws are a function of a row's key, with the ReLU before it. No mask is stored."""

import numpy as np

from fedgraph.kernels import kernel
from fedgraph.kernels.hashing import mix


@kernel
def drop(
    part: int, parts: int, keys: np.ndarray, seed: np.uint64, rate: float, relu: bool, x: np.ndarray, out: np.ndarray
) -> None:
    """Zero with probability `rate`, else x / (1 - rate). The hash has 32 bits, so that eight are drawn at once."""
    threshold, kept, zero = np.uint32(rate * 2.0**32), x.dtype.type(1 / (1 - rate)), x.dtype.type(0)
    for row in range(len(x) * part // parts, len(x) * (part + 1) // parts):
        base = mix(np.uint64(keys[row]) ^ seed)
        low, high = np.uint32(base), np.uint32(base >> np.uint64(32))
        for column in range(x.shape[1]):
            bits = np.uint32(low + np.uint32(column) * np.uint32(0x9E3779B9))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13)) ^ high) * np.uint32(0xC2B2AE35))
            bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
            value = x[row, column]
            out[row, column] = (zero if relu and value < zero else value) * (kept if bits >= threshold else zero)


@kernel
def where_positive(part: int, parts: int, result: np.ndarray, scale: float, grad: np.ndarray, out: np.ndarray) -> None:
    """The gradient of ReLU and dropout together, which their result tells."""
    kept, zero = grad.dtype.type(scale), grad.dtype.type(0)
    for row in range(len(grad) * part // parts, len(grad) * (part + 1) // parts):
        for column in range(grad.shape[1]):
            value = grad[row, column] * kept
            out[row, column] = value if result[row, column] > zero else zero
