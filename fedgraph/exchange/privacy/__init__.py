"""What may leave a client, and the record of what did (docs/privacy.md).

Start at `gate.py`, which checks every payload against the owner's consent and policy. `ledger.py` records it, in the
format of `ledger_file.py`. `preview.py` estimates it before a run, and `noise.py` draws noise for sums.
"""
