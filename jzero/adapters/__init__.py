"""Flax modules as plain loss functions."""
