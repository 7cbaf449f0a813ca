defaults: [moleculenet, _self_]
name: esol
