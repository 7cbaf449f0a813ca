"""Free text as hashed words, which needs no vocabulary that owners would have to share."""

import numpy as np
import polars as pl

from fedgraph.data.tables.io.table import to_text
from fedgraph.kernels.hashing import hash_text, stream

NODE_BUCKETS = 2048
EDGE_BUCKETS = 128  # Edge features are stored densely.

# Scripts that leave no space between words count each character as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_WORD = rf"[{_UNSPACED}]|[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED}]]+"


def hashed_words(cells: pl.Series, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut text into words without case, and hash each to a bucket. Stored models depend on every step of this.

    Args:
        cells: A column of text, in which null holds no word.
        buckets: The number of inputs.

    Returns:
        The int64 row and bucket of each input that is 1.
    """
    words = cells.str.normalize("NFKC").str.to_lowercase().str.extract_all(_WORD)
    found = pl.DataFrame({"word": words}).with_row_index("row").explode("word").drop_nulls()
    text = to_text(found["word"])
    hashes = hash_text(text.values, text.indptr, stream("word")).view(np.uint64) % np.uint64(buckets)
    inputs = np.unique(found["row"].to_numpy().astype(np.int64) * buckets + hashes.astype(np.int64))
    return inputs // buckets, inputs % buckets
