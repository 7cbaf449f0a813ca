"""A table schema as a YAML file that people edit."""

from pathlib import Path

import yaml

from fedgraph.data.tables.schema import ENCODING_KEY, TableSchema, parse_schema
from fedgraph.errors import InputError
from fedgraph.files import make_folder, write_file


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
