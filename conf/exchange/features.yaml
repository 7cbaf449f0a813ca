name: features
timeout: 60         # seconds for which a call to a peer is retried
on_failure: fail    # or skip: go on without that peer's nodes, and count them
