"""A whole run: the model and text that a config names, the loop, and its logs."""
