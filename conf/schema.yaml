defaults:
  - trainer: null
  - model: null
  - exchange: null
  - partition: null
  - task: node
  - data: tables
  - _self_

data:
  edges: ""         # with data.nodes, the tables to draft from
scaling: false      # fix the means and scales of these tables; false leaves them to pooled sums
merge: []           # instead, several owners' drafts to unite
run: null           # instead, a trained model or its folder, whose frozen schema is written
out: schema.yaml
overwrite: false
