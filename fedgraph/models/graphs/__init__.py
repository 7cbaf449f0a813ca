"""Models that give one row of outputs for each small graph."""
