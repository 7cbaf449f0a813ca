defaults: [pyg, _self_]
kind: Coauthor
name: CS
