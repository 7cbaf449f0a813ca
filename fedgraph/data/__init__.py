"""Data sets and users' tables, as graphs."""
