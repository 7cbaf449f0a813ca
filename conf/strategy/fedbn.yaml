name: fedbn
fraction: 1.0  # the share of clients that train in a round
