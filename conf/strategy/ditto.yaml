name: ditto
fraction: 1.0  # the share of clients that train in a round
mu: 0.1        # the pull of the shared model on a personal one; 0 is none
