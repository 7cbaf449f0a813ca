# @package _global_
policy:
  peers: null       # the peers that it deals with; null is all
  columns: null     # the columns that it uses, by name or position (3, 0-99); the others are blanked; null is all
  node_types: null  # the node types that peers are told about; null is all
  max_rows: null    # how many of its nodes peers are ever told about, over all runs with this state folder
  confirm_ids: true # false never shows whether it has an id that it has not named itself
  show_labels: true # false keeps its label counts from the server
  show_metrics: null  # false keeps its losses and scores from the server; null follows show_labels
  min_group: null   # the smallest exchange.min_group that it accepts; null is 2, or in a simulation the run's
  min_noise: 0      # the smallest exchange.noise that it accepts for its sums
  require: []       # any of secure_aggregation, dp, encoder
