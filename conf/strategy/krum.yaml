name: krum
fraction: 1.0  # the share of clients that train in a round
malicious: 0  # the number f of hostile clients to tolerate; it needs 2f + 3 updates
