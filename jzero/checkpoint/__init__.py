"""Checkpoints: Orbax files in true shapes, free of any mesh."""
