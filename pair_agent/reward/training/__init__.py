"""How a model learns: its batches, losses, loop and checkpoints."""
