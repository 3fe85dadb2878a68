"""Data sets, and the replay and guard sets drawn from them."""
