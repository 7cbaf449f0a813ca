"""Users' own node and edge tables. Only the modules that read files import polars."""
