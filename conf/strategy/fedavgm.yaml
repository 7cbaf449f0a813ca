name: fedavgm
fraction: 1.0  # the share of clients that train in a round
lr: 1.0
momentum: 0.5
