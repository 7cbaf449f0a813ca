"""A task says which examples a client has, and what is to be learned from them."""
