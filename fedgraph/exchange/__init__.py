"""Both ends of the peer protocol: the owner's gate and service, and the asker's stubs and cache."""
