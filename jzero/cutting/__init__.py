"""Turns a plain loss function into a chain, by cutting its trace."""
