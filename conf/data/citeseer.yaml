defaults: [pyg, _self_]
kind: Planetoid
name: CiteSeer
