"""Every setting of jzero. Each config format becomes one `Config`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Literal, Self

from jzero.config import deepspeed
from jzero.config.code import Code
from jzero.config.data import Data
from jzero.config.log import Log
from jzero.config.model import Lora, Model
from jzero.config.objective import Objective
from jzero.config.optimization import Compress, LossScale, Optimizer, Precision, Schedule
from jzero.config.placement import Batch, Mesh, Offload, Pipeline, Zero
from jzero.config.run import Checkpoint, CompileCache, Processes
from jzero.config.section import Section, setting
from jzero.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Config(Section):
    """All settings. A group may be given as a dict: `Config(zero={"stage": 3})`."""

    seed: int = setting(0, "Seeds initial weights, dropout and data order.", least=0)
    steps: int | None = setting(None, "Optimizer steps in the run.", least=1)
    clip_norm: float = setting(0.0, "Clip gradients to this global norm. 0 is off.", least=0)
    recompute: Literal["none", "matmuls", "full"] = setting(
        "none", "Remat: nothing, all but matmul outputs, or all."
    )
    overlap: bool | None = setting(
        None,
        "Overlap transfers with compute. Default: on GPUs, in passes that gather or "
        "reduce-scatter.",
    )
    xla_options: tuple[str, ...] = setting(
        (), "XLA options for the step, as name=value. They override jzero's."
    )
    setup: tuple[Code, ...] = setting(
        (), "Calls that `jzero train` makes first, such as gin bindings."
    )
    batch: Batch = Batch()
    zero: Zero = Zero()
    offload: Offload = Offload()
    pipeline: Pipeline = Pipeline()
    mesh: Mesh = Mesh()
    precision: Precision = Precision()
    loss_scale: LossScale = LossScale()
    compress: Compress = Compress()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    model: Model = Model()
    lora: Lora = Lora()
    data: Data = Data()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()
    compile_cache: CompileCache = CompileCache()
    processes: Processes = Processes()
    # Keys that a DeepSpeed file left to its caller. `initialize` names them.
    unfilled: tuple[str, ...] = ()
    deterministic: bool = setting(False, "Use only deterministic GPU kernels. It costs speed.")
    masked_means: bool = setting(
        True,
        "Take a loss's masked means over the global batch, and warn if it is no mean over rows.",
    )
    objective: Objective = Objective()
    unroll: int = setting(
        32,
        "On GPUs, run a stack of up to so many layers without a loop, if none of it travels. "
        "That is faster, and compiles longer. 0 is off.",
        least=0,
    )

    def _check(self) -> None:
        if self.seed >= 2**32:
            raise ConfigError(f"seed is {self.seed}. Set it under 2**32.")
        if self.offload.params != "none" and self.zero.stage != 3:
            raise ConfigError(
                f"offload.params={self.offload.params} needs zero.stage=3, not {self.zero.stage}. "
                "Raise the stage, or set offload.params=none."
            )
        widths = {
            "optimizer.state_dtype": self.optimizer.state_dtype,
            "precision.master": self.precision.master,
        }
        for name, width in widths.items():
            if width != "fp32" and self.optimizer.is_one_bit:
                raise ConfigError(
                    f"{name}={width} cannot go with optimizer.name={self.optimizer.name}, whose "
                    "workers keep exact copies of the state and would drift from rounded ones. "
                    f"Leave {name} out, or use adamw."
                )
        if self.precision.frozen is None:
            self.data._refuse("calibration_rows", "precision.frozen=None")
        if self.checkpoint.weights_from:
            self.data._refuse("calibration_rows", "checkpoint.weights_from")
        if self.objective.name == "dpo" and self.model.dropout:
            self.model._refuse("dropout", "objective.name=dpo")
        if self.precision.dtype != "fp16":
            self.loss_scale._refuse_unused(set(), f"precision.dtype={self.precision.dtype}")

    @classmethod
    def from_deepspeed(
        cls, source: str | os.PathLike[str] | Mapping[str, Any], **settings: Any
    ) -> Self:
        """Reads a DeepSpeed config, from a path or a dict. `settings` fill in and win over it."""
        return cls.from_dict(deepspeed.translate(source, settings))
