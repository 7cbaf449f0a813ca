"""Bidirectional subgraphs."""

from dataclasses import replace

import numpy as np

from fedgraph.kernels.segments import offsets, segment_ids
from fedgraph.sampling.batch import MiniBatch, SampledEdges


def mirrored(batch: MiniBatch) -> MiniBatch:
    """Add the reverse of every edge whose ends are not yet joined that way. It has the edge's id and columns.

    Reverses go to the reverse type, or else to the edges' own.
    """
    edges = {}
    for name, own in batch.edges.items():
        other = batch.edges.get(name.reverse(), own)
        width, count = len(batch.nodes[name.source].keys), len(batch.nodes[name.target].keys)
        own_targets, new_sources = segment_ids(own.indptr), segment_ids(other.indptr)
        new = ~np.isin(other.sources * width + new_sources, own_targets * width + own.sources)
        targets = np.concatenate([own_targets, other.sources[new]])
        order, counts = np.argsort(targets, kind="stable"), np.bincount(targets, minlength=count)
        columns = {key: np.concatenate([column, other.columns[key][new]])[order] for key, column in own.columns.items()}
        ids = None if own.ids is None or other.ids is None else np.concatenate([own.ids, other.ids[new]])[order]
        degrees = counts.copy()
        if own.degrees is not None:
            degrees[: len(own.degrees)] = np.maximum(own.degrees, counts[: len(own.degrees)])
        sources = np.concatenate([own.sources, new_sources[new]])[order]
        edges[name] = SampledEdges(offsets(counts), sources, columns, ids, degrees)
    return replace(batch, edges=edges)
