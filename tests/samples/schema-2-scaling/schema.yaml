# A fedgraph table schema. Every owner imports with the same copy.
format: 2
columns:
  id: id
  label: [fraud]
  owner: bank
  source: payer
  target: payee
directed: true
reverse: true
ids: per_owner
nulls: [\N, 'NULL', 'null', NA, N/A, n/a, '#N/A', NaN, nan]
label:
  kind: class
  names: ['0', '1']
  rule: {above: 0.0}
shares: [0.6, 0.2, 0.2]
sparse: false
features:
- {column: balance, type: number, missing: false, log_unit: 10.0, mean: 2.7940515595845077, scale: 1.630317106546281}
edge_features:
- {column: amount, type: number, missing: false, log_unit: 1.0, mean: 3.9073408986840854, scale: 1.8159375948812901}
