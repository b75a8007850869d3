"""Puts the chain, the layout and the optimizer together into `init` and `step`."""
