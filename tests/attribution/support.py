"""Tables in which the cause of every alert is known."""

import re
from pathlib import Path

import numpy as np
import polars as pl

TABLES = ("data=tables", "data.nodes=accounts.csv", "data.edges=transfers.csv", "data.edge_id=ref")


def plant(count, seed=0):
    """Write accounts.csv and transfers.csv, and return both with the causes of each fraud, as (kind, name).

    An account is a fraud if its `risk` is high, its `country` is XX, it received a huge transfer, or it was paid by an
    account that is `listed`.
    """
    rng = np.random.default_rng(seed)
    ids = np.array([f"A{number}" for number in range(count)])
    risky, foreign, enriched, paid, listed, others = np.split(rng.permutation(count), np.arange(1, 6) * (count // 25))
    risk = rng.normal(0, 1, count)
    risk[risky] += 7
    country = rng.choice(["DE", "FR", "IT"], count)
    country[foreign] = "XX"
    ends = rng.choice(np.setdiff1d(np.arange(count), listed), (3 * count, 2))
    huge = np.stack([rng.choice(others, len(enriched)), enriched], axis=1)
    ends = np.concatenate([huge, np.stack([listed, paid], axis=1), ends[ends[:, 0] != ends[:, 1]]])
    amounts = rng.lognormal(4, 0.5, len(ends))
    amounts[: len(huge)] *= 300
    causes = {ids[row]: {("column", "risk")} for row in risky} | {ids[row]: {("column", "country")} for row in foreign}
    for number, row in enumerate([*enriched, *paid]):
        causes[ids[row]] = {("edge", f"T{number}"), ("column", "amount" if number < len(huge) else "listed")}
    accounts = pl.DataFrame(
        {
            "id": ids,
            "bank": rng.choice(["a", "b"], count),
            "risk": risk.round(3),
            "balance": rng.normal(500, 100, count).round(2),
            "country": country,
            "segment": rng.choice(["retail", "business"], count),
            "listed": np.isin(np.arange(count), listed),
            "fraud": np.isin(ids, list(causes)).astype(int),
        }
    )
    transfers = pl.DataFrame(
        {
            "ref": [f"T{number}" for number in range(len(ends))],
            "source": ids[ends[:, 0]],
            "target": ids[ends[:, 1]],
            "amount": amounts.round(2),
            "fee": rng.uniform(0, 2, len(ends)).round(2),
        }
    )
    accounts.write_csv("accounts.csv")
    transfers.write_csv("transfers.csv")
    return accounts, transfers, causes


def read(path):
    return pl.read_csv(path, schema_overrides={"id": pl.String, "name": pl.String})


def log_odds(path="predictions.csv"):
    """The log-odds of the class 1, by id."""
    table = pl.read_csv(path, schema_overrides={"id": pl.String})
    return dict(zip(table["id"], (table["probability_1"] / table["probability_0"]).log(), strict=True))


def totals(table):
    return dict(table.group_by("id", maintain_order=True).agg(pl.col("contribution").sum()).iter_rows())


def scores_on_page(path="explanations.html"):
    """The score and the baseline of each explanation."""
    found = re.findall(r"<b>([^<]+)</b>, against\s+(\S+) with", Path(path).read_text())
    return [tuple(float(number.replace(",", "")) for number in pair) for pair in found]
