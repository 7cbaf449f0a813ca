# GINE with attention among each graph's nodes.
defaults: [gin, _self_]
name: gps
inputs: [shortest_paths]
heads: 4
