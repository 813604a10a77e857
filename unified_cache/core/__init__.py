"""The tree, its components and the policies. Nothing here knows of SGLang or of torch."""
