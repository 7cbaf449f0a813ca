defaults: [moleculenet, _self_]
name: tox21
