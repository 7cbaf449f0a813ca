name: trimmed_mean
fraction: 1.0  # the share of clients that train in a round
trim: 0.2  # the share dropped at each end, rounded down to whole clients
