defaults:
  - _self_
  - trainer: null
  - model: null
  - exchange: null
  - partition: null
  - task: node
  - data: tables

name: ???           # this owner's name, as the other owners' edges spell it
schema: null        # the schema.yaml that all owners share
run: null           # instead, a trained model or its folder: the tables are for scoring, and need no labels
out: null           # the partition's folder; null is parts/<name>
overwrite: false    # replace the partition in out
