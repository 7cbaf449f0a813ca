"""Models, as training sees them."""
