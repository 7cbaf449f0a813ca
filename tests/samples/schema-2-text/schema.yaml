# A fedgraph table schema. Every owner imports with the same copy.
format: 2
columns:
  id: id
  label: [label]
  split: train_mask
  source: source
  target: target
directed: false
reverse: false
ids: per_owner
nulls: [\N, 'NULL', 'null', NA, N/A, n/a, '#N/A', NaN, nan]
label:
  kind: class
  names: [a, b]
shares: [0.6, 0.2, 0.2]
sparse: true
features:
- {column: feat.0, type: boolean, missing: false}
- {column: feat.1, type: boolean, missing: false}
- {column: feat.2, type: boolean, missing: false}
- {column: note, type: text, missing: false, buckets: 2048}
