"""What clients say about their prefixes: that they will come back for one, or never."""
