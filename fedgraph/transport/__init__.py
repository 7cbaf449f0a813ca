"""How bytes get from one party to another. Nothing here knows what they mean."""

import os

# gRPC's core logs every failed handshake to stderr. We report the cause ourselves.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
