name: local_head
fraction: 1.0  # the share of clients that train in a round
head: null     # the parts of the model that stay with each client, such as [convs.1]; null is the last layer
