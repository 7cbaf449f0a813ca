"""Limits of the protocol, set above real use. docs/deployment.md states them."""

PROTOCOL = 1  # the version, which the server and its clients must share

MESSAGE_BYTES = 1 << 30  # the payload of one call or reply
GREETING_BYTES = 1 << 24  # a client's first frame
CHUNK_BYTES = 1 << 20  # the part of a payload in one gRPC message
BACKLOG_BYTES = 2 << 30  # waiting for one connection
IDS_PER_REQUEST = 1 << 18  # in one request to a peer
FANOUT = 10_000  # neighbours that may be asked for, for each node
CALLS_IN_FLIGHT = 64  # from one caller at one client
CONNECTIONS = 1024  # at one listener
