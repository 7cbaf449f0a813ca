name: fedpub
fraction: 1.0  # the share of clients that train in a round
sharpness: 3.0  # averaging weights are proportional to exp(sharpness * similarity)
l1: 0.0        # the weight of the masks' L1 norm; the paper uses 1.0e-3
mu: 1.0e-3     # the weight of the proximal term
