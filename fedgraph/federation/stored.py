"""Groups of arrays in one stored file."""

from collections.abc import Mapping

from fedgraph.graph.array_files import Arrays, load_arrays, save_arrays

__all__ = ["group", "grouped", "load_arrays", "save_arrays"]


def grouped(groups: Mapping[str, Arrays]) -> Arrays:
    return {f"{group}/{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def group(arrays: Arrays, name: str) -> Arrays:
    return {key.removeprefix(f"{name}/"): array for key, array in arrays.items() if key.startswith(f"{name}/")}
