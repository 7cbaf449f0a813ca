# GCN layers, then a linear classifier.
name: gcn_head
layers: 2
hidden: 64
dropout: 0.5
