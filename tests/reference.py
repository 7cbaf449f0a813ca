"""`python -m tests.reference` rewrites docs/settings.md from the files in conf/."""

import re

from fedgraph.cli.main import COMMANDS
from fedgraph.config.help import CONF, options
from tests.processes import REPOSITORY

PAGE = REPOSITORY / "docs" / "settings.md"
_GROUPS = ("data", "partition", "task", "model", "trainer", "optimizer", "exchange", "strategy", "experiment")
_HEAD = """# Settings

Every default, from [conf/](../conf). Give a setting as `key=value`, and choose an option as `group=option`.
`--cfg job` shows what a command would run with. `python -m tests.reference` writes this page.
"""


def _rows(name, prefix):
    """A row for each setting of one file, with the comment beside it."""
    text, path = (CONF / f"{name}.yaml").read_text(), []
    prefix = "" if "@package _global_" in text else prefix
    for indent, key, value, comment in re.findall(r"^( *)(\w+):(?: +([^#\n]*?))? *(?:# (.*))?$", text, re.MULTILINE):
        path[len(indent) // 2 :] = [key]
        if value and key not in ("defaults", "reader") and (key != "name" or value != name.rpartition("/")[2]):
            default = "required" if value == "???" else f"`{value}`"
            yield f"{prefix}{'.'.join(path)}", default, comment.replace("|", "\\|").replace("<", "&lt;")


def _uses(name):
    text = (CONF / f"{name}.yaml").read_text()
    picks = re.findall(r"^  - (?:override /)?(\w+): (?!null)(\w+)$", text, re.MULTILINE)
    shared = re.findall(r"^  - shared/(\w+)$", text, re.MULTILINE)
    bases = re.findall(r"^(?:defaults: \[|  - )([a-z]\w+)(?:,|$)", text, re.MULTILINE)
    return [*(f"`{group}={option}`" for group, option in picks), *(f"the settings of {one}" for one in shared + bases)]


def _table(title, files):
    lines = [f"## {title}\n", "| | setting | default | |", "| --- | --- | --- | --- |"]
    for label, name, prefix in files:
        rows = [f"`{key}` | {default} | {comment}" for key, default, comment in _rows(name, prefix)]
        rows = ([f" | | takes {', '.join(uses)}"] if (uses := _uses(name)) else []) + rows or [" | | "]
        lines += [f"| {'' if index else f'**{label}**'} | {row} |" for index, row in enumerate(rows)]
    return "\n".join([*lines, ""])


def page():
    tables = [
        _table("Commands", [(name, name, "") for name in COMMANDS]),
        _table("Shared by commands", [(name, f"shared/{name}", "") for name in options("shared")]),
        *(_table(group, [(name, f"{group}/{name}", f"{group}.") for name in options(group)]) for group in _GROUPS),
    ]
    return "\n".join([_HEAD, *tables])


if __name__ == "__main__":
    PAGE.write_text(page())
