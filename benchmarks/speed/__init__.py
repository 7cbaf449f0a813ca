"""Our speed beside that of PyG with pyg-lib. `make bench` runs it, and docs/performance.md has the table.

Our side runs as the `fedgraph` command does. The peer runs under three settings of glibc's allocator (`PEER_SETTINGS`),
and its fastest counts. All four take turns, and a row gives the median of five turns after a warm-up. On one thread a
time is the process's CPU time, and on two it is wall time.

The method of each row:

- Row 1 compares with `pyg_lib.sampler.neighbor_sample` without edge ids, on the same seeds. Batch sizes agree within
  3%. Like the peer, it has the whole graph and relabels local ids. Row 1k hashes the nodes' keys, but makes no RPC.
- Row 2 times sampling, features, forward, backward and Adam inside `fedgraph simulate`. On our first batch and weights,
  both sides' loss and gradient norms agree within 0.1%. In row 2s, our side on one thread and on two take 15 turns.
- Row 3 multiplies the whole graph at width 64, against a CSR matrix. Result and gradient norms agree. Torch transposes
  the matrix in every backward pass. In row 3k the peer has a backward pass of its own, with a transpose made once.
- Row 4 is one run over 8% of the nodes on a random partition, with a cold cache, over the TLS relay. Batch sizes agree
  within 5%. It excludes start-up, which takes each process some seconds. The peer has its best setting of row 2,
  and one batch to warm up. Row 4w is the second epoch of another run, with the cache and the heaps of the first.
- Row 6 uses 2 layers, width 64, 4 heads and equal weights. Loss and gradient norms agree. Memory is the rise in peak
  resident size.
- Row 7 is wall time with compiled kernels. The run has 3,000 small steps, 1,000 evaluations and 2,000 messages.
- Row 8 adds `bytes.model` and `bytes.exchange`, with seed 0. The FedGraph library reports 378 MB for this run.

The baseline is installed into ~/.cache/fedgraph/peer.

In rows 1 to 5, the graph has 12 million directed edges and 100 features, and a batch reaches about 317,000 nodes and
655,000 edges. The model is float32, of width 128 and without dropout.
"""
