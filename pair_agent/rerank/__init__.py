"""Scoring candidates with a trained model."""
