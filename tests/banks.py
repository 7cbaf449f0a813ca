"""Generated tables of two banks, in which mules receive small transfers. Each `day` gives new rows of the same kind."""

import numpy as np
import polars as pl

BANKS = ("a", "b")
COLUMNS = ("data.edge_id=ref", "data.edge_features=[amount]", "data.features=[balance,age,region,opened]")
TRAINING = ("rounds=12", "eval.every=6", "model.hidden=16", "model.layers=1", "optimizer.lr=0.05")


def bank_tables(day=0, accounts=400, mules=0.15):
    """The pooled accounts and transfers. Bank b's balances are thirty times bank a's, on every day."""
    random = np.random.default_rng(day)
    bank = np.array(BANKS)[np.arange(accounts) % 2]
    fraud = random.random(accounts) < mules
    ids = np.array([f"A{day}-{i}" for i in range(accounts)])
    nodes = pl.DataFrame(
        {
            "id": ids,
            "bank": bank,
            "balance": (random.lognormal(6, 1.5, accounts) * np.where(bank == "b", 30, 1)).round(2),
            "age": random.integers(18, 80, accounts),
            "region": random.choice(["north", "south", "east"], accounts),
            "opened": np.datetime_as_string(
                np.datetime64("2020-01-01") + 200 * day + random.integers(0, 900, accounts)
            ),
            "fraud": fraud.astype(int),
        }
    )
    payee = np.repeat(np.arange(accounts), 5)
    payer = (payee + random.integers(1, accounts, len(payee))) % accounts
    edges = pl.DataFrame(
        {
            "ref": [f"T{day}-{i}" for i in range(len(payee))],
            "payer": ids[payer],
            "payee": ids[payee],
            "payer_bank": bank[payer],
            "payee_bank": bank[payee],
            "amount": (random.lognormal(5, 0.4, len(payee)) * np.where(fraud[payee], 0.3, 1)).round(2),
        }
    )
    return nodes, edges


def write_tables(folder, nodes, edges, bank=None):
    """Write all rows, or those that `bank` holds, and return the settings that name the files."""
    if bank is not None:
        nodes = nodes.filter(bank=bank)
        edges = edges.filter((pl.col("payer_bank") == bank) | (pl.col("payee_bank") == bank))
    folder.mkdir(parents=True, exist_ok=True)
    nodes.write_csv(folder / "accounts.csv")
    edges.write_csv(folder / "transfers.csv")
    return f"data.nodes={folder / 'accounts.csv'}", f"data.edges={folder / 'transfers.csv'}"


def import_banks(command, folder, nodes, edges, *settings):
    """Import each bank's rows into `folder`/NAME."""
    for bank in BANKS:
        tables = write_tables(folder.with_name(f"{folder.name}-{bank}"), nodes, edges, bank)
        command("import", f"name={bank}", *tables, f"out={folder / bank}", "overwrite=true", *settings)
