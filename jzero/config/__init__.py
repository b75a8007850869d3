"""The schema, and its readers for ml_collections, gin and DeepSpeed files."""
