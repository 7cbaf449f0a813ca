"""The table schema: what owners must agree on for their tables to be encoded alike."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import yaml

from fedgraph.data.preparation import Shares
from fedgraph.errors import InputError
from fedgraph.files import check_format, make_folder, write_file
from fedgraph.settings import Positive, Settings, parse

FORMAT = 1
ENCODING_KEY = "tables"

FeatureType = Literal["number", "boolean", "date", "category", "tokens"]
LabelKind = Literal["class", "multilabel", "regression"]
IdScope = Literal["per_owner", "global"]


def _require_distinct(values: tuple[str, ...], what: str) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"{what} lists {repeated[0]!r} twice")


class Roles(Settings):
    """The columns that are not features."""

    id: str | None = None
    label: tuple[str, ...] = ()
    owner: str | None = None
    split: str | None = None
    node_time: str | None = None
    source: str | None = None
    target: str | None = None
    source_owner: str | None = None
    target_owner: str | None = None
    edge_id: str | None = None
    edge_time: str | None = None


class Feature(Settings):
    """One column. `missing` adds an input that marks its empty cells.

    Numbers and dates become `(value - mean) / scale`. Categories and tokens get an input for each of
    `values`; tokens are cut at `separator`.
    """

    column: str
    type: FeatureType
    missing: bool = False
    mean: float | None = None
    scale: Positive | None = None
    values: tuple[str, ...] = ()
    separator: str | None = None

    def __post_init__(self) -> None:
        if (self.mean is None) != (self.scale is None) or (self.mean is not None and not self.numeric):
            raise ValueError("mean and scale go together, and with a number or a date only")
        if bool(self.values) != (self.type in ("category", "tokens")):
            raise ValueError("a category or tokens need values, and other types take none")
        if bool(self.separator) != (self.type == "tokens"):
            raise ValueError("tokens need a separator, and other types take none")
        _require_distinct(self.values, "values")

    @property
    def numeric(self) -> bool:
        return self.type in ("number", "date")


class Label(Settings):
    """`names` are the classes, or the label columns. `separator` cuts one column into several labels."""

    kind: LabelKind
    names: tuple[str, ...]
    separator: str | None = None

    def __post_init__(self) -> None:
        if not self.names:
            raise ValueError("names is empty")
        if self.separator is not None and (self.kind != "multilabel" or not self.separator):
            raise ValueError("only multilabel takes a separator, which is not empty")
        _require_distinct(self.names, "names")


class TableSchema(Settings):
    """docs/tables.md describes the fields. With no `features`, nodes get structural ones."""

    format: int
    columns: Roles
    directed: bool
    ids: IdScope
    nulls: tuple[str, ...]
    label: Label | None = None
    shares: Shares
    time_cuts: tuple[float, float, float] | None = None
    sparse: bool
    features: tuple[Feature, ...] = ()

    def __post_init__(self) -> None:
        roles, label = self.columns, self.label
        names = tuple(feature.column for feature in self.features)
        _require_distinct(names, "features")
        if taken := {roles.id, roles.owner, roles.split, *roles.label}.intersection(names):
            raise ValueError(f"{taken.pop()} is an id, owner, label or split column, and cannot be a feature")
        wanted = 0 if label is None else 1 if label.kind == "class" or label.separator else len(label.names)
        if len(roles.label) != wanted:
            raise ValueError(f"label needs {wanted} entries in columns.label, not {len(roles.label)}")
        if self.time_cuts and (not roles.node_time or sorted(self.time_cuts) != list(self.time_cuts)):
            raise ValueError("time_cuts must ascend, and need columns.node_time")

    @property
    def numeric(self) -> tuple[Feature, ...]:
        """The features that are scaled. They are a node's first inputs."""
        return tuple(feature for feature in self.features if feature.numeric)

    @property
    def scaled(self) -> bool:
        return all(feature.mean is not None for feature in self.numeric)

    def unscaled(self) -> "TableSchema":
        return replace(self, features=tuple(replace(feature, mean=None, scale=None) for feature in self.features))

    def encoding(self) -> dict[str, Any]:
        """The schema as `Graph.encoding` holds it."""
        return {ENCODING_KEY: _without_blanks(self.plain())}


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_blanks(item)
            for key, item in value.items()
            if item is not None and (item != [] or key == "nulls")
        }
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value


def _parse(content: Any, what: object) -> TableSchema:
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"{what} is not a table schema: it has no format. Draft one from the tables.")
    check_format(content["format"], FORMAT, what)
    try:
        return parse(TableSchema, content)
    except InputError as error:
        problem = str(error).replace(" See the settings with --cfg job.", "")
        raise InputError(f"{what} is not a valid table schema (docs/tables.md):\n{problem}") from None


def schema_of(encoding: Mapping[str, Any]) -> TableSchema:
    """The schema in the `encoding` of a graph, a partition or a run."""
    if ENCODING_KEY not in encoding:
        raise InputError("This data did not come from tables, so it has no schema by which to read tables.")
    return _parse(encoding[ENCODING_KEY], "The stored encoding")


class _Loader(yaml.SafeLoader):
    """Leaves `no`, `007` and `2024-01-02` as text, which YAML would retype. The fields' types convert it."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def load_schema(path: Path) -> TableSchema:
    try:
        content = yaml.load(path.expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read the schema {path}: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if isinstance(content, dict) and str(content.get("format")).isdecimal():
        content["format"] = int(content["format"])
    return _parse(content, path)


def save_schema(schema: TableSchema, path: Path) -> None:
    make_folder(path.parent)
    content = schema.encoding()[ENCODING_KEY]
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)
    write_file(path, "# A fedgraph table schema. Every owner imports with the same copy.\n" + text)
