name: finetune
fraction: 1.0  # the share of clients that train in a round
epochs: 3      # fine-tuning epochs before each evaluation
lr: null       # their learning rate; null is optimizer.lr
