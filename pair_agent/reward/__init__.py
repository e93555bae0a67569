"""Triples, the PAIR model, its trainer and its folder on disk."""
