"""Reinforcement-learning mathematics in plain torch. It knows neither text nor grids."""
