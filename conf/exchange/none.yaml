# Cut edges are dropped, and clients never call each other.
name: none
