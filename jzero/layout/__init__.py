"""The device mesh, and where each tensor lives on it."""
