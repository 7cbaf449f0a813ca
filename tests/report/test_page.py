import copy
import logging
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

import fedgraph
from fedgraph.report import charts
from fedgraph.report.page import render
from tests.processes import lines_of, summary_of

SMALL = ("data.nodes=120", "partition=random", "rounds=3")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = [], [], [], []
        self.feed(html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.texts.append(data.strip())
            if self.lasttag in ("td", "th"):
                self.rows[-1].append(data.strip())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Path(fedgraph.simulate("demo", *SMALL, out=tmp_path_factory.mktemp("run"), quiet=True)["out"])


def crowded(run, clients, classes):
    summary = summary_of(run)
    one = summary["clients"]["client-0"] | {"label_sums": list(range(len(classes)))}
    summary["clients"] = {name: copy.deepcopy(one) | {"edges_from": dict.fromkeys(clients, 7)} for name in clients}
    summary["labels"]["names"] = classes
    return summary


def test_it_shows_the_runs_figures(run):
    page, summary = Page((run / "report.html").read_text()), summary_of(run)
    assert ["accuracy", *(f"{summary[part]['accuracy']:.4f}" for part in ("val", "test", "chance"))] in page.rows
    for name, client in summary["clients"].items():
        results, mix, edges = (row for row in page.rows if row[0] == name and row[1][0].isdigit())
        assert results[5] == f"{client['test']['accuracy']:.4f}"
        assert mix[1] == str(client["examples"]["train"])
        assert edges[1:4] == [str(client["edges_from"][source]) for source in summary["clients"]]
    assert [len(value.split()) for key, value in page.attributes if key == "points"] == [3] * 8
    assert "estimate" not in page.text and "had faults" not in page.text


def test_it_asks_for_nothing(run):
    html = (run / "report.html").read_text()
    assert not re.search(r"//|url\(|@import|src=|href=\"[^#]|<script|<link", html)


@pytest.mark.parametrize("count", [2, 20])
def test_names_stay_text(run, count):
    names = ["<script>", '"><img src=x>{{ 7 * 7 }}', *map(str, range(count - 2))]
    summary = crowded(run, names, names[::-1]) | {"status": "failed", "error": "<script>"}
    summary["labels"]["positive"] = "<script>" if count == 2 else None
    summary["faults"] = {"missed": {"<script>": [1]}}
    page = Page(render("<script>", summary, lines_of(run)))
    assert not {"script", "img"} & set(page.tags)
    assert set(names[:2]) <= set(page.texts)


def test_a_large_run_stays_small(run):
    clients = [f"client-{number}" for number in range(100)]
    lines = [lines_of(run)[0] | {"round": number} for number in range(1, 3001)]
    html = render("large", crowded(run, sorted(clients), list(map(str, range(200)))), lines)
    page = Page(html)
    assert [row[0] for row in page.rows if row[0] in clients] == clients * 2
    assert "191 others" in page.texts and html.count("h1v1h-1z") == 9900
    assert len(html) < 400_000


def test_faults_and_estimates_are_marked(run):
    faults = {"missed": {"client-1": [1, 2, 3, 7]}, "skipped_nodes": {"client-2": 1200}, "retries": 5}
    page = Page(render("run", summary_of(run) | {"faults": faults, "estimate": True}, lines_of(run)))
    assert [row[1:] for row in page.rows[-3:]] == [["client-1", "4", "1 to 3, 7"], ["client-2", "1,200"], ["5"]]
    assert "test accuracy (estimate)" in page.texts


@pytest.mark.parametrize("values", [[0], [5, 5], [-3, -3], [1e-9, 2e-9], [0.2, 1e30], [0] * 999 + [9] + [0] * 999])
def test_a_curve_fits_its_frame_and_keeps_its_spike(values):
    chart = charts.line_chart("", {"val": list(enumerate(values, 1))})
    xs, ys = zip(*chart.curves[0].points, strict=True)
    assert charts.LEFT < min(xs) <= max(xs) <= charts.RIGHT and charts.TOP <= min(ys) <= max(ys) <= charts.BOTTOM
    assert len(set(ys)) == len(set(values)) and len(xs) <= 602


def test_a_run_that_fails_at_once_has_a_report(tmp_path):
    with pytest.raises(fedgraph.RunError):
        fedgraph.simulate("demo", *SMALL, "optimizer.lr=1e38", "trainer.steps=4", out=tmp_path, quiet=True)
    assert "The run failed after round 0" in Page((tmp_path / "report.html").read_text()).text


def test_a_report_that_cannot_be_written_loses_nothing(tmp_path, caplog):
    @fedgraph.register_hook("block_report")
    class Block(fedgraph.Hook):
        def on_round_end(self, state):
            (tmp_path / "report.html").mkdir(exist_ok=True)

    with caplog.at_level(logging.WARNING):
        fedgraph.simulate("demo", *SMALL, "hooks=[block_report]", out=tmp_path, quiet=True)
    assert "has no report.html" in caplog.text
    assert summary_of(tmp_path)["status"] == "finished" and (tmp_path / "model.safetensors").is_file()


def test_it_puts_the_scores_in_proportion_and_counts_a_transfer_once(command, tmp_path):
    accounts = "".join(f"{i},{i % 7 + 3 * (i % 4 == 0)},{int(i % 4 == 0)}\n" for i in range(200))
    (tmp_path / "nodes.csv").write_text("id,<b>age,label\n" + accounts)
    (tmp_path / "edges.csv").write_text("source,target\n5,5\n" + "".join(f"{i},{i + 1}\n" for i in range(150)))
    tables = ("data=tables", "data.nodes=nodes.csv", "data.edges=edges.csv", "partition=random", "rounds=2")
    for directed in ("true", "false"):
        command("simulate", *tables, f"data.directed={directed}", "out=run", "overwrite=true")
        page, summary = Page((tmp_path / "run/report.html").read_text()), summary_of(tmp_path / "run")
        assert page.texts[2].replace("directed ", "") == "3 clients · 200 nodes · 151 edges"
    test = summary["test"]
    share = test["positives"] / test["examples"]
    assert summary["chance"]["ap"] == pytest.approx(share)
    assert summary["precision_recall"]["precision"][-1] == pytest.approx(share, abs=1e-4)
    assert page.texts[page.texts.index("by chance") - 1] == f"{share:.4f}"
    assert page.texts[page.texts.index(f"alerts among {test['examples']} test examples") - 1] == str(test["alerts"])
    assert ["nodes", "<b>age"] in page.rows and "recall" in page.texts
