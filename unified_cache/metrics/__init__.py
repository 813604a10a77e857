"""What an operator learns from the cache. Nothing here steers it."""
