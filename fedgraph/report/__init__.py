"""What a user sees of a run: its folder, its progress and its metrics."""
