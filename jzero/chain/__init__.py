"""A model as the engine knows it: a chain of segments that ends in a loss."""
