name: finetune
fraction: 1.0  # the share of clients that train in a round
epochs: 3      # passes over a client's examples before each evaluation
lr: null       # for those passes; null is optimizer.lr
