"""Write generated accounts and transfers for three banks. No real person or bank is in them.

One account in 40 is a mule. Its own columns differ little from anyone's, and it has as many transfers. What gives it
away is who pays it: mostly young accounts that deal in cash. Nearly all payers are at other banks.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

BANKS = np.array(["bank-a", "bank-b", "bank-c"])
MULES = 0.025
CASH_HEAVY = 0.1  # the share of such accounts, and so of an ordinary account's payers
FEEDERS = 0.8  # their share of a mule's payers


def generate(count: int, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    rng = np.random.default_rng(seed)
    bank, number = np.arange(count) % 3, np.char.zfill((np.arange(count) // 3).astype(str), 6)
    mules = rng.choice(count, round(MULES * count), replace=False)
    is_mule = np.isin(np.arange(count), mules)

    cash_heavy = rng.random(count) < CASH_HEAVY
    payees = np.repeat(np.arange(count), 4 + rng.poisson(1, count))
    payer_banks = (bank[payees] + rng.choice([0, 1, 2], len(payees), p=[0.1, 0.45, 0.45])) % 3
    fed = rng.random(len(payees)) < np.where(is_mule[payees], FEEDERS, CASH_HEAVY)
    payers = np.empty_like(payees)
    for group in range(6):
        rows = payer_banks + 3 * fed == group
        payers[rows] = rng.choice(np.flatnonzero(bank + 3 * cash_heavy == group), rows.sum())

    # Each bank's mules and other accounts are split 60/20/20.
    split = np.empty(count, int)
    for group in range(6):
        members = rng.permutation(np.flatnonzero(bank + 3 * is_mule == group))
        split[members] = np.arange(len(members)) % 5
    age = np.where(cash_heavy, rng.integers(10, 300, count), rng.integers(10, 5000, count))
    accounts = pl.DataFrame(
        {
            "account": number,
            "bank": BANKS[bank],
            "balance": np.round(rng.lognormal(7 - 0.5 * is_mule, 0.8), 2),
            "opened": np.datetime64("2026-01-01") - age.astype("timedelta64[D]"),
            "cash_share": np.round(np.where(cash_heavy, rng.beta(8, 2, count), rng.beta(1, 9, count)), 3),
            "channel": rng.choice(["app", "branch", "web"], count),
            "fraud": np.where(is_mule, "yes", "no"),
            "split": np.array(["train", "train", "train", "val", "test"])[split],
        }
    )
    transfers = pl.DataFrame(
        {
            "ref": [f"T{i:07}" for i in rng.permutation(len(payers))],
            "from_account": number[payers],
            "from_bank": BANKS[bank[payers]],
            "to_account": number[payees],
            "to_bank": BANKS[bank[payees]],
        }
    )
    return accounts, transfers.sort("ref")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--accounts", type=int, default=24_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    accounts, transfers = generate(arguments.accounts, arguments.seed)
    for bank in BANKS:
        folder = arguments.out / bank
        folder.mkdir(parents=True, exist_ok=True)
        accounts.filter(pl.col("bank") == bank).drop("bank").write_csv(folder / "accounts.csv")
        transfers.filter((pl.col("from_bank") == bank) | (pl.col("to_bank") == bank)).write_csv(
            folder / "transfers.csv"
        )
    print(f"Wrote {len(accounts):,} generated accounts and {len(transfers):,} transfers to {arguments.out}.")


if __name__ == "__main__":
    main()
