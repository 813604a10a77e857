"""The cache's say in which waiting requests the scheduler admits."""
