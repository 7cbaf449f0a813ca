defaults: [moleculenet, _self_]
name: bbbp
