"""The eviction queue, and all that can put a resume point earlier or later in it than its rank."""
