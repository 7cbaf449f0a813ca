"""The table schema: what owners must agree on for their tables to be encoded alike.

A table schema as a YAML file that people edit.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from fedgraph.data.splits import Shares
from fedgraph.errors import InputError
from fedgraph.files import check_format, make_folder, write_file
from fedgraph.graph.schema import EDGE, NODE, EdgeType, Target
from fedgraph.settings import Positive, Settings, parse

FORMAT = 1
ENCODING_KEY = "tables"

FeatureType = Literal["number", "boolean", "date", "category", "tokens"]
LabelKind = Literal["class", "multilabel", "regression"]
IdScope = Literal["per_owner", "global"]
Kind = str | EdgeType
Cuts = tuple[float, float, float]


def _require_distinct(values: tuple[str, ...], what: str) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"{what} lists {repeated[0]!r} twice")


class Columns(Settings):
    """The columns of one type of node or edge that are not features. `type` names a row's type or relation."""

    id: str | None = None
    label: tuple[str, ...] = ()
    owner: str | None = None
    split: str | None = None
    time: str | None = None
    type: str | None = None
    source: str | None = None
    target: str | None = None
    source_owner: str | None = None
    target_owner: str | None = None
    source_type: str | None = None
    target_type: str | None = None
    weight: str | None = None

    def filled_from(self, other: "Columns", names: Iterable[str]) -> "Columns":
        return replace(self, **{name: getattr(other, name) for name in names if not getattr(self, name)})


class Roles(Settings):
    """The `Columns` of both tables of a graph with one type of node and one of edge."""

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
    edge_label: tuple[str, ...] = ()
    edge_split: str | None = None
    weight: str | None = None


_NODE_ROLES = {"id": "id", "label": "label", "owner": "owner", "split": "split", "time": "node_time"}
_EDGE_ROLES = {name: f"edge_{name}" for name in ("id", "label", "split", "time")} | {
    name: name for name in ("source", "target", "source_owner", "target_owner", "weight")
}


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


class Part(Settings):
    """One type of node or edge. A type of node with no `columns.id` has no table: its nodes are the edges' ends."""

    type: Kind
    columns: Columns = Columns()
    sparse: bool = False
    features: tuple[Feature, ...] = ()

    def __post_init__(self) -> None:
        columns, names = self.columns, tuple(feature.column for feature in self.features)
        _require_distinct(names, "features")
        if taken := {columns.id, columns.owner, columns.split, *columns.label}.intersection(names):
            raise ValueError(f"{taken.pop()} is an id, owner, label or split column, and cannot be a feature")
        if isinstance(self.type, EdgeType) and (self.sparse or self.type.is_reverse):
            raise ValueError("a relation is not sparse, and its name does not begin with rev_")

    @property
    def numeric(self) -> tuple[Feature, ...]:
        """The features that are scaled. They are the first inputs."""
        return tuple(feature for feature in self.features if feature.numeric)

    @property
    def inputs(self) -> list[str]:
        """The column that each input comes from."""
        flags = [one.column for one in self.features for _ in range((len(one.values) or not one.numeric) + one.missing)]
        return [one.column for one in self.numeric] + flags

    @property
    def flag_count(self) -> int:
        return len(self.inputs) - len(self.numeric)


class TableSchema(Settings):
    """docs/tables.md describes the fields. Code reads `parts`, which `types` or the fields of an untyped graph give."""

    format: int
    columns: Roles = Roles()
    directed: bool
    reverse: bool = False
    ids: IdScope
    nulls: tuple[str, ...]
    label: Label | None = None
    shares: Shares
    time_cuts: Cuts | None = None
    edge_time_cuts: Cuts | None = None
    sparse: bool = False
    features: tuple[Feature, ...] = ()
    edge_features: tuple[Feature, ...] = ()
    types: tuple[Part, ...] = ()

    def __post_init__(self) -> None:
        label, part = self.label, self.labelled
        _require_distinct(tuple(str(one.type) for one in self.types), "types")
        if self.types and (self.columns != Roles() or self.features or self.edge_features or self.sparse):
            raise ValueError("with types, each has its own columns, sparse and features")
        if sum(bool(one.columns.label) for one in self.parts.values()) > 1:
            raise ValueError("only one type of node or edge can have labels")
        wanted = 0 if label is None else 1 if label.kind == "class" or label.separator else len(label.names)
        if (found := len(part.columns.label) if part else 0) != wanted:
            raise ValueError(f"label needs {wanted} entries in columns.label, not {found}")
        for name, parts in (("time_cuts", self.nodes.values()), ("edge_time_cuts", self.edges.values())):
            cuts = getattr(self, name)
            if cuts and (sorted(cuts) != list(cuts) or not any(one.columns.time for one in parts)):
                raise ValueError(f"{name} must ascend, and need a time column")
        if stray := {end for name in self.edges for end in (name.source, name.target)} - self.nodes.keys():
            raise ValueError(f"types lacks the node type {stray.pop()}")
        if part and isinstance(part.type, EdgeType) and not (self.symmetric(part.type) or self.reverse):
            raise ValueError("labels on directed edges need reverse: true")

    @cached_property
    def parts(self) -> dict[Kind, Part]:
        if self.types:
            return {part.type: part for part in self.types}
        node, edge = (
            Columns(**{name: getattr(self.columns, role) for name, role in roles.items()})
            for roles in (_NODE_ROLES, _EDGE_ROLES)
        )
        return {
            NODE: Part(type=NODE, columns=node, sparse=self.sparse, features=self.features),
            EDGE: Part(type=EDGE, columns=edge, features=self.edge_features),
        }

    def with_parts(self, parts: Iterable[Part], **changes: Any) -> "TableSchema":
        types = tuple(sorted(parts, key=lambda part: (isinstance(part.type, EdgeType), part.type)))
        typed = any(one.columns.type or one.columns.source_type or one.columns.target_type for one in types)
        if typed or [part.type for part in types] != [NODE, EDGE]:
            return replace(self, columns=Roles(), sparse=False, features=(), edge_features=(), types=types, **changes)
        node, edge = types
        roles = {role: getattr(node.columns, name) for name, role in _NODE_ROLES.items()}
        roles |= {role: getattr(edge.columns, name) for name, role in _EDGE_ROLES.items()}
        changes |= {"sparse": node.sparse, "features": node.features, "edge_features": edge.features}
        return replace(self, columns=Roles(**roles), types=(), **changes)

    @property
    def nodes(self) -> dict[str, Part]:
        return {name: part for name, part in self.parts.items() if isinstance(name, str)}

    @property
    def edges(self) -> dict[EdgeType, Part]:
        return {name: part for name, part in self.parts.items() if isinstance(name, EdgeType)}

    @property
    def labelled(self) -> Part | None:
        return next((part for part in self.parts.values() if part.columns.label), None)

    @property
    def target(self) -> Target | None:
        if self.label is None or self.labelled is None:
            return None
        name, kind, names = self.labelled.type, self.label.kind, self.label.names
        if isinstance(name, EdgeType):
            return Target(node_type=name.target, kind=kind, names=names, level="edge", edge_type=name)
        return Target(node_type=name, kind=kind, names=names)

    def symmetric(self, edge_type: EdgeType) -> bool:
        """Whether one type holds both directions. An edge between two types of node always has a direction."""
        return not self.directed and edge_type.source == edge_type.target

    @property
    def numeric(self) -> tuple[Feature, ...]:
        return tuple(feature for part in self.parts.values() for feature in part.numeric)

    @property
    def scaled(self) -> bool:
        return all(feature.mean is not None for feature in self.numeric)

    def with_numeric(self, numeric: Iterable[Feature]) -> "TableSchema":
        """The schema with these in the place of `self.numeric`."""
        others = iter(numeric)
        return self.with_parts(
            replace(part, features=tuple(next(others) if one.numeric else one for one in part.features))
            for part in self.parts.values()
        )

    def unscaled(self) -> "TableSchema":
        return self.with_numeric(replace(feature, mean=None, scale=None) for feature in self.numeric)

    def encoding(self) -> dict[str, Any]:
        """The schema as `Graph.encoding` holds it."""
        return {ENCODING_KEY: _without_blanks(self.plain())}


def _without_blanks(value: Any) -> Any:
    if isinstance(value, dict):
        items = ((key, _without_blanks(item)) for key, item in value.items())
        return {key: item for key, item in items if item not in (None, [], {}) or key == "nulls"}
    return [_without_blanks(item) for item in value] if isinstance(value, list) else value


def parse_schema(content: Any, what: object) -> TableSchema:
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
    return parse_schema(encoding[ENCODING_KEY], "The stored encoding")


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
    return parse_schema(content, path)


def save_schema(schema: TableSchema, path: Path) -> None:
    make_folder(path.parent)
    content = schema.encoding()[ENCODING_KEY]
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)
    write_file(path, "# A fedgraph table schema. Every owner imports with the same copy.\n" + text)
