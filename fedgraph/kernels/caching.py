"""The disk cache of compiled kernels: Numba's own, changed in three ways.

- An entry is valid for one version of this whole package, since a kernel inlines helpers from other files.
- Kernels that were compiled into the package are read even if it is read-only now, as in the Docker image.
- With nowhere to write, a kernel is compiled in each process, where Numba would raise.

Numba has no public interface for these, so tests/kernels/test_caching.py checks each in real processes.
"""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile


@cache
def _digest(folder: Path) -> bytes:
    """A hash of all modules in a folder."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(folder.glob("[!.]*.py")))).digest()


class _ReadOnlyLocator:
    """The last of Numba's places for a cache: the package's `__pycache__`, although it cannot be written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @classmethod
    def from_function(cls, function: Callable[..., Any], _source: str) -> Self:
        return cls(function)

    def get_cache_path(self) -> str:
        return str(Path(inspect.getfile(self._function)).with_name("__pycache__"))

    def get_disambiguator(self) -> str:
        return str(self._function.__code__.co_firstlineno)

    def get_source_stamp(self) -> None:
        """`KernelCache` has a stamp of its own."""

    def ensure_cache_path(self) -> None:
        raise PermissionError


class _CacheImpl(CompileResultCacheImpl):
    _locator_classes: ClassVar[list[type]] = [*CompileResultCacheImpl._locator_classes, _ReadOnlyLocator]


class KernelCache(FunctionCache):
    """The cache of one kernel.

    Args:
        function: The kernel, as a Python function.
    """

    _impl_class = _CacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        package = Path(inspect.getfile(function)).parent
        folders = dict.fromkeys([self.cache_path, str(package / "__pycache__")])
        self._indexes = [IndexDataCacheFile(folder, self._impl.filename_base, _digest(package)) for folder in folders]
        self._cache_file = self._indexes[0]

    def _load_overload(self, signature: Any, context: Any) -> Any:
        key = self._index_key(signature, context.codegen())
        for index in self._indexes:
            with suppress(OSError):
                if (stored := index.load(key)) is not None:
                    return self._impl.rebuild(context, stored)
        return None

    def _save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super()._save_overload(signature, compiled)
