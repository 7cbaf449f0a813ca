"""Graphs, their partitions, and the partition file format."""
