"""Judging a finished run: `verdict.py` words its warnings, and `decisions.py` puts its scores in proportion."""
