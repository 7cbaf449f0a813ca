name: fedyogi
fraction: 1.0  # the share of clients that train in a round
lr: 0.01       # the server's learning rate
betas: [0.9, 0.99]
tau: 1.0e-3
