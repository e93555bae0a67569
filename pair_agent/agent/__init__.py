"""Candidate generators, and the agent that sends the best of N."""
