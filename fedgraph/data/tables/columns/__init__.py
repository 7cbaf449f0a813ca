"""What a column holds, and how its cells become features, labels and splits.

`kinds.py` guesses a column's kind when a schema is drafted. `features.py` and `labels.py` read columns as a schema
says. Start with `read_features`. `vectors.py` tells vectors from lists of ids, and `words.py` hashes free text.
"""
