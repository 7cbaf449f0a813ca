name: features
timeout: 60         # seconds to keep retrying an RPC to a peer
on_failure: fail    # or skip: continue without that peer's nodes, and count them
