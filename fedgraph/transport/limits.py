"""Limits of the protocol, set above real use. docs/deployment.md states them."""

PROTOCOL = 1

MESSAGE_BYTES = 1 << 30
GREETING_BYTES = 1 << 24
CHUNK_BYTES = 1 << 20
BACKLOG_BYTES = 2 << 30  # waiting for one connection
IDS_A_REQUEST = 1 << 18
FANOUT = 10_000
CALLS_IN_FLIGHT = 64  # from one caller at one client
CONNECTIONS = 1024
