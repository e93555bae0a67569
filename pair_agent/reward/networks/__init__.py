"""The architectures that score a candidate after a prefix, and their parts."""
