"""Numba loops over plain arrays. Start with `runtime`, which compiles and runs them, and `caching`.

- `hashing`, `draws`: seeds, hashes and the random draws that follow node keys.
- `segments`: helpers for CSR offsets, used by every layer of the package.
- `spmm`, `dense`, `edgewise`, `softmax`, `gin`: the arithmetic behind `fedgraph.models`, written with `vectors`.
- `transposing`: a layer's weights as the rows that `spmm` reads.
- `packing`: bin packing of small graphs.

Kernels release the GIL and are cached on disk. They check no bounds, so callers validate what they pass.
"""
