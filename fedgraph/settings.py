"""The base class of typed settings, and the validation of plain data against it, through pydantic.

The defaults of built-in components stand in `conf/` alone.
"""

import dataclasses
import difflib
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, dataclass_transform

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from fedgraph.errors import InputError

T = TypeVar("T")

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
# The limit on every setting that memory grows with, however small the data is. docs/limits.md lists them.
LARGEST_SIZE = 10_000_000
Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, le=30 * 86400)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """The base of all typed settings. Every subclass becomes a frozen, keyword-only dataclass.

    `parse` and `pick` check the values against the fields' annotations, and refuse unknown keys. The constructor does
    not. The fields' names are the keys in YAML, on the wire and in checkpoints, so they must not be renamed.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def plain(self) -> dict[str, Any]:
        """The settings as data that JSON and YAML can hold, without the `later` ones that are at their defaults."""
        return _plain(self)


def later(default: T) -> T:
    """Declare a field that the first release lacks, with the `default` that behaves as that release did.

    At that value it is left out of messages and fingerprints, so older clients join and older folders resume.
    """
    return dataclasses.field(default=default, metadata={"later": True})


def later_defaults(kind: Any) -> dict[str, Any]:
    """The defaults of those fields of the dataclass `kind` that were declared with `later`."""
    return {field.name: field.default for field in dataclasses.fields(kind) if "later" in field.metadata}


def without_defaults(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return `values` without the entries that equal those of `defaults`."""
    return {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}


_SCALARS = frozenset({type(None), int, float, str, bool})


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) is not dict and dataclasses.is_dataclass(value) and not isinstance(value, type):
        names, defaults = _fields_of(type(value))
        value = without_defaults({name: getattr(value, name) for name in names}, defaults)
    if isinstance(value, dict):  # most items are scalars, in each round's checkpoint
        return {key: item if type(item) in _SCALARS else _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


@cache
def _fields_of(kind: Any) -> tuple[list[str], dict[str, Any]]:
    return [field.name for field in dataclasses.fields(kind)], later_defaults(kind)


_adapter: Any = cache(TypeAdapter)


def parse(kind: type[T], data: Any, prefix: str = "") -> T:
    """Validate plain data, and build an instance of `kind` from it.

    Args:
        kind: A subclass of `Settings`, or any other type that pydantic can validate.
        data: Dictionaries, lists and scalars, as YAML or JSON give them.
        prefix: The key under which the user knows `data`, for messages.

    Raises:
        InputError: The data does not fit. The message names up to five problems.
    """
    try:
        return _adapter(kind).validate_python(data)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem, prefix) for problem in _telling(error.errors())[:5])
        # Pydantic also catches a ValueError from a user's own code, such as a method's `check_with`.
        raised = (problem.get("ctx", {}).get("error") for problem in error.errors())
        raise InputError("\n".join(problems)) from next((one for one in raised if isinstance(one, Exception)), None)


def _telling(problems: list[Any]) -> list[Any]:
    """Pydantic's errors, or only those of limits, beside which each other branch of a union would complain too."""
    return [problem for problem in problems if _is_over_limit(problem)] or problems


def _is_over_limit(problem: Any) -> bool:
    return problem["type"] == "less_than_equal" and isinstance(problem["ctx"]["le"], int) and problem["ctx"]["le"] > 1


def _explain(problem: Any, prefix: str) -> str:
    """One of pydantic's errors, as a sentence about a setting."""
    # Pydantic puts the branch of a union, such as "constrained-int", among the keys.
    parts = [part for part in problem["loc"] if isinstance(part, str) and part.isidentifier()]
    key = ".".join(filter(None, [prefix, *parts]))
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return f"Unknown setting {key}. See the settings with --cfg job."
    if problem["type"] == "missing":
        return f"The setting {key} is missing."
    if _is_over_limit(problem):
        return f"{key}={problem['input']!r:.200} is above the limit of {problem['ctx']['le']:,}. Lower it."
    return f"{key}={problem['input']!r:.200}: {problem['msg'].removeprefix('Value error, ')}."


def pick(kind: type[T], config: dict[str, Any]) -> T:
    """Parse those keys of a command's `config` that are fields of `kind`, and ignore the others."""
    names = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return parse(kind, {key: value for key, value in config.items() if key in names})


def suggest(word: str, options: list[str]) -> str:
    """A sentence, with a leading space, that offers the one of `options` closest to a misspelt `word`.

    Empty if none is close.
    """
    anagrams = [option for option in options if sorted(option) == sorted(word)]
    close = anagrams or difflib.get_close_matches(word, options, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def require_inert(data: Any, key: str = "settings") -> None:
    """Refuse data from another machine that holds Hydra's instructions to build or look up something.

    Args:
        data: Plain settings, nested to any depth.
        key: How the message names `data`.

    Raises:
        InputError: There is a `_target_` key or a `${...}` interpolation.
    """
    if isinstance(data, dict):
        for name, value in data.items():
            if name == "_target_":
                raise InputError(f"{key} holds a _target_. Settings from the server must be plain data.")
            require_inert(value, f"{key}.{name}")
    elif isinstance(data, list):
        for value in data:
            require_inert(value, key)
    elif isinstance(data, str) and "${" in data:
        raise InputError(f"{key} holds an interpolation. Settings from the server must be plain data.")
