"""Our speed beside that of PyG with pyg-lib. `make bench` runs it, and docs/performance.md has the table.

The method of each row:

Times are the process's CPU time with one torch thread, after one warm-up, at a machine load of 8 to 25. Rows 3 and 4
are single runs, and the others are medians of two to four.

- Row 1 compares with `pyg_lib.sampler.neighbor_sample` without edge ids, on the same seeds. Batch sizes agree within
  3%.
- Row 2 times sampling, features, forward, backward and Adam inside `fedgraph simulate`. On our first batch and weights,
  both sides' loss and gradient norms agree within 0.1%.
- Row 3 multiplies the whole graph at width 64, against a CSR matrix. Result and gradient norms agree.
- Row 4 covers 8% of the nodes on a random partition, with a cold cache, over the TLS relay. Batch sizes agree within
  5%. It excludes start-up, which takes each process some seconds.
- Row 6 uses 2 layers, width 64, 4 heads and equal weights. Loss and gradient norms agree. Memory is the rise in peak
  resident size.
- Row 7 is wall time with compiled kernels; one run on the idle machine took 25.6 s against 9.2 s. Imports take a
  quarter. The rest is mostly Python, autograd and Flower overhead on 3,000 small steps, 1,000 evaluations and 2,000
  messages.
- Row 8 adds `bytes.model` and `bytes.exchange`, with seed 0. The FedGraph library reports 378 MB for this run.

The baseline is installed into ~/.cache/fedgraph/peer.

In rows 1 to 5, the graph has 12 million directed edges and 100 features, and a batch reaches about 317,000 nodes and
655,000 edges. The model is float32, of width 128 and without dropout.
"""
