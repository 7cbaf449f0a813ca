name: local_head
fraction: 1.0  # the share of clients that train in a round
head: null     # the modules that stay local, such as [convs.1]; null is the last layer
