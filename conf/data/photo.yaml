defaults: [pyg, _self_]
kind: Amazon
name: Photo
