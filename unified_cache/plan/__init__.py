"""Chooses pool sizes for a model and a trace."""
