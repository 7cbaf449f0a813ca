"""Ways to give each node of a pooled graph an owner."""
