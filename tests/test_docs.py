"""The commands in the docs. Those in `sh` blocks are run, and those in `bash` blocks are checked for their settings."""

import re
import shlex
import sys

import polars as pl
import pytest
from sklearn.metrics import average_precision_score

from tests import reference
from tests.processes import REPOSITORY, summary_of

FRAUD = REPOSITORY / "examples/fraud/README.md"
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")), FRAUD]
ENTRY_POINTS = {("python", "server.py"): "server", ("python", "client.py"): "client"}
_LOCATED = {"python": sys.executable, "server.py": REPOSITORY / "server.py", "client.py": REPOSITORY / "client.py"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    """Each command as its words, with loops unrolled."""

    def unroll(loop):
        return "".join(loop[3].replace(f"${loop[1]}", value) for value in loop[2].split())

    block = re.sub(r"for (\w+) in ([^;]*); do\n(.*?)done\n", unroll, block.replace("\\\n", " "), flags=re.DOTALL)
    return [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]


def as_fedgraph(words):
    if tuple(words[:2]) in ENTRY_POINTS:
        return [ENTRY_POINTS[tuple(words[:2])], *words[2:]]
    return words[1:] if words[0] == "fedgraph" else None


@pytest.fixture(autouse=True)
def examples_at_hand(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")


def follow(page, command, processes):
    """Commands in the foreground run in this process, which saves importing torch for each."""
    background = []
    for block in blocks(page, "sh"):
        for words in commands(block.replace("127.0.0.1:9090", processes.address)):
            program = [_LOCATED.get(word, word) for word in words]
            if words == ["wait"]:
                while background:
                    background.pop().exits(0)
            elif words[-1] == "&":
                background.append(processes.start(*program[:-1]))
            elif words[0] == "fedgraph":
                command(*words[1:])
            else:
                processes.start(*program).exits(0)
    for block in blocks(page, "python"):
        exec(block, {"__name__": "docs"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_a_page(page, command, processes):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for block in blocks(page, "bash"):
        for arguments in filter(None, map(as_fedgraph, commands(block))):
            assert command(*[word for word in arguments if word != "&"], "--cfg", "job")
    if page != FRAUD:
        follow(page, command, processes)


def test_the_settings_page_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run python -m tests.reference"


def test_the_banks_do_better_together(command, processes):
    follow(FRAUD, command, processes)
    together, tested = summary_of("runs/together"), []
    for bank in ("bank-a", "bank-b", "bank-c"):
        assert together["clients"][bank]["test"]["ap"] > summary_of(f"runs/{bank}")["test"]["ap"] + 0.3
        accounts = pl.read_csv(f"data/banks/{bank}/accounts.csv", schema_overrides={"account": pl.String})
        predictions = pl.read_csv(f"runs/state-{bank}/predictions.csv", schema_overrides={"id": pl.String})
        assert predictions["id"].equals(accounts["account"])
        tested.append(accounts.hstack(predictions).filter(pl.col("split") == "test"))
    pooled = pl.concat(tested)
    assert (pooled["fraud"] == "yes").mean() == pytest.approx(0.002, abs=0.0003) and together["metric"] == "ap"
    exact = average_precision_score(pooled["fraud"] == "yes", pooled["probability_yes"])
    assert together["test"]["ap"] == pytest.approx(exact, rel=0.01)
    assert "bank-c" in (processes.folder / "runs/together/report.html").read_text()
