"""RPCs of opaque bytes between the server and the clients, in one process or over gRPC.

Start with `channel.py`: a `Channel` makes calls and a `Dispatcher` answers them. `wire.py` encodes their payloads.

Over gRPC, each client holds one stream (`relay_client.py`) to the server (`relay.py`), which forwards peers' calls.
The stream carries `frames.py`, and both ends use `queues.py`. `direct.py` bypasses the relay. `sealing.py` and
`signed_keys.py` encrypt peers' calls from end to end, and `credentials.py` and `authority.py` handle TLS certificates.
"""

import os

# gRPC's core logs every failed handshake to stderr. We report the cause ourselves.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
