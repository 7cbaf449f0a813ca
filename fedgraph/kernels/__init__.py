"""Numba loops over plain arrays.

Kernels release the GIL and are cached on disk. They check no bounds: callers validate what they pass.
None uses Numba's threading layer, which can abort the process beside torch's OpenMP on macOS or when
two clients enter it at once. Those that take `(part, parts)` first are spread over threads by `threads.in_parts`."""
