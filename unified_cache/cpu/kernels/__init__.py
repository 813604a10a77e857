"""Plain torch kernels whose results do not depend on the shape of the batch."""
