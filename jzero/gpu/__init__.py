"""Compiles the step for a GPU on a machine that has none."""

from jzero.gpu.compiler import CompiledStep, compile_step

__all__ = ["CompiledStep", "compile_step"]
