# GIN that also reads the edges' features.
defaults: [gin, _self_]
name: gine
