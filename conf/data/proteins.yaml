# @package _global_
defaults: [tu, _self_]

rounds: 50
data:
  name: PROTEINS
