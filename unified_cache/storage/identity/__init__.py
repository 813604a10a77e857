"""Which weights and settings made some KV, so that a store serves it to no others."""
