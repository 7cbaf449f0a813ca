"""How the server turns clients' updates into the next model. An option wraps one of Flower's, or is a `Method`."""
