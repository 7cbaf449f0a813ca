"""Gaussian noise that no other party can predict, and that a repeated call does not draw again."""

import numpy as np


def keyed_normal(secret: bytes, keys: np.ndarray, width: int) -> np.ndarray:
    """Return [keys, width] standard normal numbers, from AES of each key and a counter.

    Args:
        secret: The AES key. The same secret and key always give the same row.
        keys: An int64 for each row.
        width: The length of a row.
    """
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    from scipy.special import ndtri

    blocks = np.empty((len(keys), (width + 1) // 2, 2), np.int64)
    blocks[..., 0] = keys[:, None]
    blocks[..., 1] = np.arange(blocks.shape[1])
    encrypted = Cipher(algorithms.AES(secret), modes.ECB()).encryptor().update(blocks.tobytes())
    bits = np.frombuffer(encrypted, np.uint64).reshape(len(keys), 2 * blocks.shape[1])[:, :width]
    return ndtri(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


def gaussian_epsilon(multiplier: float, delta: float) -> float:
    """Return the exact epsilon, at `delta`, of one release with noise of `multiplier` times its sensitivity.

    Balle and Wang, Improving the Gaussian Mechanism for Differential Privacy (2018), theorem 8.
    """
    from dp_accounting import get_epsilon_gaussian  # takes a second to import

    return float(get_epsilon_gaussian(multiplier, delta))
