# A fedgraph table schema. Every owner imports with the same copy.
format: 1
columns:
  id: id
  label: [label]
  owner: owner
  split: split
  source: source
  target: target
  source_owner: source_owner
  target_owner: target_owner
directed: false
reverse: false
ids: per_owner
nulls: [\N, 'NULL', 'null', NA, N/A, n/a, '#N/A', NaN, nan]
label:
  kind: class
  names: ['no', 'yes']
shares: [0.6, 0.2, 0.2]
sparse: false
features:
- column: kind
  type: category
  missing: false
  values: [x, y, z]
- {column: size, type: number, missing: false}
