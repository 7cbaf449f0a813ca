"""RPCs between clients, whatever they are about.

`client.py` sends requests, with a deadline and retries. `server.py` hands each one to its service at the owner.
`mailbox.py` builds an all-to-all exchange on the two. Start at `client.py`.
"""
