name: krum
fraction: 1.0  # the share of clients that train in a round
malicious: 0  # hostile clients to withstand; needs twice as many updates and 3 more
