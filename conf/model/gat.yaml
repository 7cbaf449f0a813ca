name: gat
layers: 2
hidden: 64
dropout: 0.5
heads: 4
