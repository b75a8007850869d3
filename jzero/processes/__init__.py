"""A job of several processes: how they find each other, keep in step, and end together."""
