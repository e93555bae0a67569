"""The weights that ship with the package. `recipes/starter` makes them, and README.md here credits their data."""

from pathlib import Path

FOLDER = Path(__file__).parent
"""This is the starter model's folder. Its encoders are loaded by name."""
MEANING_ADAPTER = FOLDER / "meaning.safetensors"
REACTIONS = FOLDER / "reactions.safetensors"
