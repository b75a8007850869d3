"""What fits on a machine, and which layout is likely to be fastest. It allocates nothing."""
