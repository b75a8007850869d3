"""Runs a chain from a table of work. A run without a pipeline is the table for one stage."""
