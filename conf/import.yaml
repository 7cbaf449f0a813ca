defaults:
  - _self_
  - trainer: null
  - model: null
  - exchange: null
  - partition: null
  - task: node
  - data: tables

name: ???           # this owner's name, as the other owners' edge tables spell it
schema: null        # the schema.yaml that all owners share
run: null           # a trained run whose schema to use instead, for scoring; labels are then optional
on_drift: fail      # or warn: with run=, import even if a column is far from what the model was trained on
out: null           # the partition's folder; null is parts/<name>
overwrite: false    # replace an earlier result in out
