"""GridWorld: a fast test bed in which an agent keeps learning, and keeps what it knew."""
