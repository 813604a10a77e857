"""Divides the memory between the pools, before SGLang builds them."""
