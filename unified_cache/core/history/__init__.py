"""What the cache has seen and how it was used, and from that why a token missed."""
