"""One training step in jzero, hand-written JAX, PyTorch and DeepSpeed, each in its own processes.

`task.py` says what they compute. `team.py` starts the processes, and `__main__.py` runs in each.
There, only `with_jzero.py` imports jzero.
"""
