"""The radix tree and its three kinds of slot: FULL KV, sliding windows and mamba states."""
