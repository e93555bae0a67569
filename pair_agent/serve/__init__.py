"""The HTTP API of `pair serve`: reranking, the proxy, and recording."""
