"""The third tier, behind the host. Only worker threads ever call the store."""
