name: fedprox
fraction: 1.0  # the share of clients that train in a round
mu: 0.01       # the weight of the proximal term
