"""The rules that keep the package readable. `lint-imports` checks the layers and forbids import circles."""

import ast
import importlib
import inspect
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import fedgraph
from fedgraph.config.help import options

PACKAGE = Path(fedgraph.__file__).parent


@cache
def sources():
    return {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def public(body, *kinds):
    return [node for node in body if isinstance(node, kinds) and not node.name.startswith("_")]


def test_no_folder_has_more_than_18_modules():
    sizes = Counter(path.parent for path in sources())
    assert {folder: size for folder, size in sizes.items() if size > 18} == {}


def test_no_public_class_name_is_defined_twice():
    names = Counter(node.name for tree in sources().values() for node in public(tree.body, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def name_comparisons(tree, group):
    """The comparisons of something called like `group` with a literal name of one of its options."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            text = ast.unparse(node)
            literals = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            by_name = re.search(rf"\b{group}\.name (==|!=|in \(|not in \()|\b{group}'\]\['name'\]\)? (==|!=|in) ", text)
            if by_name or (re.search(rf"\b{group}\b", text) and literals & set(options(group))):
                yield text


def test_only_its_own_files_compare_the_name_of_an_exchange_or_a_task():
    found = {
        (str(path), text)
        for group, home in (("exchange", "training/modes"), ("task", "training/tasks"))
        for path, tree in sources().items()
        if not path.is_relative_to(home)
        for text in name_comparisons(tree, group)
    }
    assert found == set()


def test_a_comparison_of_names_is_noticed():
    for code in ("run.task.name == LINK", "options.task in ('edge', 'link')", "config['task']['name'] != GRAPH"):
        assert list(name_comparisons(ast.parse(code), "task")) == [code]


def unlisted(node, names):
    text = ast.get_docstring(node) or ""
    return [name for name in names if not re.search(rf"^\s+\**{name}:|`{name}\b", text, re.MULTILINE)]


def arguments(function):
    names = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


def documentation_gaps(path, tree):
    """Public names without a docstring, and arguments or fields that theirs does not name."""
    module = ".".join(["fedgraph", *path.with_suffix("").parts])
    named = [(node.name, node, arguments(node)) for node in public(tree.body, ast.FunctionDef)]
    for kind in public(tree.body, ast.ClassDef):
        bases = inspect.getmro(getattr(importlib.import_module(module.removesuffix(".__init__")), kind.name))[1:]
        inherited = {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
        fields = [node.target.id for node in kind.body if isinstance(node, ast.AnnAssign)]
        fields = [name for name in fields if name not in inherited and not name.startswith("_")]
        constructors = [node for node in kind.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"]
        named.append((kind.name, kind, [*fields, *(name for one in constructors for name in arguments(one))]))
        for method in public(kind.body, ast.FunctionDef):
            if method.name not in inherited:
                named.append((f"{kind.name}.{method.name}", method, arguments(method)))
    for name, node, wanted in [("the module", tree, []), *named]:
        if any(ast.unparse(decorator) == "overload" for decorator in getattr(node, "decorator_list", ())):
            continue
        if not ast.get_docstring(node):
            yield f"{path}: {name} has no docstring"
        elif missing := unlisted(node, wanted):
            yield f"{path}: {name} does not describe {', '.join(missing)}"


def test_each_public_name_says_what_it_is_and_names_its_arguments():
    assert [gap for path, tree in sources().items() for gap in documentation_gaps(path, tree)] == []


def test_a_neighbour_sampled_batch_enters_at_most_30_files(tmp_path):
    """From the end of one step to the end of the next, with the peers' replies, which come on the same thread."""
    entered = set()

    def note(frame, event, argument):
        if event == "call" and (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            entered.add(path.relative_to(PACKAGE).as_posix())

    @fedgraph.register_hook("trace_one_batch")
    class Trace(fedgraph.Hook):
        def on_batch_end(self, state):
            if (state.client, state.round) == ("client-0", 2):
                sys.setprofile(note if state.step == 0 else None)

    settings = "trainer=neighbor trainer.batch_size=16 trainer.steps=2 trainer.prefetch=0 cache_mb=0 partition=random"
    fedgraph.simulate(
        "demo", "data.nodes=600", "hooks=[trace_one_batch]", *settings.split(), rounds=2, out=tmp_path / "run"
    )
    assert {"exchange/privacy/gate.py", "exchange/services/neighbors.py", "training/optimizers.py"} <= entered
    assert len(entered) <= 30, sorted(entered)


def test_the_architecture_page_names_files_and_definitions_that_exist():
    page = (PACKAGE.parent / "docs/architecture.md").read_text()
    for path in re.findall(r"`((?!conf/)\w+/[\w/]*(?:\.py)?)`", page):
        assert path == "fedgraph/" or (PACKAGE / path).exists(), path
    for name, path in re.findall(r"`([\w.]+)` in\s+`([\w/]+\.py)`", page):
        defined = {getattr(node, "name", None) for node in ast.walk(sources()[Path(path)])}
        assert set(name.split(".")) <= defined, (name, path)
