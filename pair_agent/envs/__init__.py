"""Dialogue environments."""
