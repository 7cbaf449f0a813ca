name: fedpub
fraction: 1.0  # the share of clients that train in a round
sharpness: 3.0  # a share in a client's average goes with exp(this times the models' similarity)
l1: 0.0        # the weight of the masks' L1 norm; the paper has 1.0e-3
mu: 1.0e-3     # the weight of the squared distance from the model that a client was sent
