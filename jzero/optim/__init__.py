"""Optimizers, rate schedules and loss scaling, all in true shapes and free of any mesh."""
