"""Every setting of jzero. Each config format becomes one `Config`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Literal, Self

from jzero.config import deepspeed
from jzero.config.section import Section, setting
from jzero.errors import ConfigError

DType = Literal["fp32", "bf16", "fp16"]


@dataclasses.dataclass(frozen=True)
class Batch(Section):
    """size = micro x accumulation x devices. Two give the third; with none, `step` decides."""

    prefix = "batch."
    size: int | None = setting(None, "Rows in one optimizer step, over all devices.", least=1)
    micro: int | None = setting(None, "Rows that one device runs at a time.", least=1)
    accumulation: int | None = setting(None, "Micro-batches per device and step.", least=1)


@dataclasses.dataclass(frozen=True)
class Zero(Section):
    prefix = "zero."
    stage: Literal[0, 1, 2, 3] = setting(
        0, "What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also parameters."
    )
    keep_whole_below: int = setting(
        0, "At stage 3, parameters with fewer elements per layer stay on every device.", least=0
    )


@dataclasses.dataclass(frozen=True)
class Pipeline(Section):
    prefix = "pipeline."
    stages: int = setting(1, "Groups of devices that each run a part of the model.", least=1)
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = setting(
        "1f1b", "The order of the passes."
    )
    chunks: int = setting(2, "interleaved: the parts of the model on each stage.", least=2)
    split: Literal["cost", "parameters", "uniform"] = setting(
        "cost", "What the stages get equal shares of: estimated work, parameters or layers."
    )
    layers: tuple[int, ...] = setting(
        (), "In place of split, the layers in each part. A segment that does not repeat is one."
    )

    @property
    def all_chunks(self) -> int:
        return self.stages * (self.chunks if self.schedule == "interleaved" else 1)

    def _check(self) -> None:
        if self.stages == 1:
            self._refuse_unused({"stages", "split"}, "pipeline.stages=1")
        if self.schedule != "interleaved":
            used = {"stages", "schedule", "split", "layers"}
            self._refuse_unused(used, f"pipeline.schedule={self.schedule}")
        if self.layers:
            self._refuse_unused({"stages", "schedule", "chunks", "layers"}, "pipeline.layers")
            if len(self.layers) != self.all_chunks or min(self.layers) < 1:
                raise ConfigError(
                    f"pipeline.layers is {self.layers}. Give {self.all_chunks} numbers of 1 or "
                    "more: one for each stage, or each chunk if they are interleaved."
                )


@dataclasses.dataclass(frozen=True)
class Mesh(Section):
    """The devices that are left over from these and the pipeline split the batch."""

    prefix = "mesh."
    tensor: int = setting(1, "Devices that split each matmul between them.", least=1)
    shard: int | None = setting(
        None,
        "ZeRO shards within groups of this size, which replicate. Default: one group.",
        least=1,
    )


@dataclasses.dataclass(frozen=True)
class Precision(Section):
    prefix = "precision."
    dtype: DType = setting("fp32", "The compute type. Master weights are always fp32.")
    grad_dtype: DType = setting("fp32", "The type in which gradients accumulate.")
    reduce_dtype: DType | None = setting(
        None, "The type in which gradients travel. Default: each parameter's compute type."
    )
    keep_fp32: tuple[str, ...] = setting(
        (), "Glob patterns for parameters that stay fp32 in the forward pass, such as *norm."
    )
    max_skips: int = setting(
        20, "Stop after this many non-finite steps in a row, unless the scale can fall.", least=1
    )


@dataclasses.dataclass(frozen=True)
class LossScale(Section):
    """Applies to fp16 only."""

    prefix = "loss_scale."
    fixed: float = setting(0.0, "A constant scale. 0 makes it dynamic.", least=0)
    initial_power: int = setting(16, "The dynamic scale starts at 2 to this power.", least=0)
    window: int = setting(1000, "Clean steps between doublings.", least=1)
    hysteresis: int = setting(2, "Overflows before the first halving.", least=1)
    consecutive_hysteresis: bool = setting(False, "Any clean step restores the hysteresis.")
    minimum: float = setting(1.0, "An overflow at this scale stops the run.", least=2**-24)

    def _check(self) -> None:
        if self.initial_power > 127 or 2.0**self.initial_power < self.minimum:
            raise ConfigError(
                f"The loss scale would start at 2**{self.initial_power}, which must lie between "
                f"loss_scale.minimum={self.minimum} and 2**127. Change loss_scale.initial_power."
            )


_OPTIMIZER_USES = {
    "adam": {"betas", "eps"},
    "adamw": {"betas", "eps"},
    "lamb": {"betas", "eps", "min_trust", "max_trust"},
    "lion": {"betas"},
    "adagrad": {"eps"},
    "sgd": {"momentum", "nesterov"},
    "muon": {"momentum", "adam_lr", "betas", "eps"},
}


@dataclasses.dataclass(frozen=True)
class Optimizer(Section):
    prefix = "optimizer."
    name: Literal["adam", "adamw", "lamb", "lion", "adagrad", "sgd", "muon"] = setting(
        "adamw", "adam adds the weight decay to the gradient; adamw decouples it."
    )
    lr: float = setting(1e-3, "The learning rate; the peak, under a schedule.", least=0)
    weight_decay: float = setting(0.0, "Weight decay.", least=0)
    decay_matrices_only: bool = setting(False, "Spare biases and norm scales the decay.")
    betas: tuple[float, float] = setting((0.9, 0.999), "Decay rates of the moments.")
    eps: float | None = setting(
        None, "Added to the root of the second moment. Default: 1e-8; adagrad 1e-10.", least=0
    )
    momentum: float | None = setting(None, "For sgd (default 0) and muon (0.95).", least=0)
    nesterov: bool = setting(False, "Nesterov momentum, for sgd.")
    min_trust: float = setting(0.01, "The lowest trust ratio, for lamb.", least=0)
    max_trust: float = setting(10.0, "The highest trust ratio, for lamb.", least=0)
    adam_lr: float | None = setting(
        None, "For muon: the peak rate of the tensors that Adam updates. Default: lr.", least=0
    )

    def _check(self) -> None:
        common = {"name", "lr", "weight_decay", "decay_matrices_only"}
        self._refuse_unused(common | _OPTIMIZER_USES[self.name], f"optimizer.name={self.name}")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"optimizer.betas is {self.betas}. Each must be from 0 to under 1.")
        if self.eps == 0:
            raise ConfigError("optimizer.eps is 0, which turns a zero gradient into NaN. Use 1e-8.")
        if self.min_trust > self.max_trust:
            raise ConfigError(
                f"optimizer.min_trust={self.min_trust} is above max_trust={self.max_trust}. "
                "Lower the one or raise the other."
            )
        if self.nesterov and not self.momentum:
            raise ConfigError("optimizer.nesterov needs a momentum. Set optimizer.momentum=0.9.")


_WARMUP = {"min_lr", "warmup_steps", "warmup_shape"}
_SCHEDULE_USES = {
    "constant": set(),
    "warmup": _WARMUP,
    "warmup_decay": _WARMUP | {"total_steps"},
    "warmup_cosine": {"warmup_steps", "warmup_shape", "total_steps", "first_ratio", "final_ratio"},
    "one_cycle": {"min_lr", "rise_steps", "fall_steps", "rise_stairs", "fall_stairs"}
    | {"interval", "lr_decay", "cycle_beta1", "beta1_range", "beta1_growth"},
    "range_test": {"interval", "growth", "staircase"},
}


@dataclasses.dataclass(frozen=True)
class Schedule(Section):
    """DeepSpeed's rate schedules. They advance on each applied update, not on a skipped one."""

    prefix = "schedule."
    name: Literal[
        "constant", "warmup", "warmup_decay", "warmup_cosine", "one_cycle", "range_test"
    ] = setting("constant", "The shape. optimizer.lr is its peak; for range_test, its start.")
    min_lr: float = setting(0.0, "The rate at the foot of the warm-up or the cycle.", least=0)
    warmup_steps: int = setting(1000, "Length of the warm-up. Under 2 counts as 2.", least=0)
    warmup_shape: Literal["log", "linear"] = setting("log", "How the warm-up rises.")
    total_steps: int | None = setting(None, "Where the decay ends. Default: steps.", least=1)
    first_ratio: float = setting(0.0, "warmup_cosine starts at this share of the peak.", least=0)
    final_ratio: float = setting(1e-4, "warmup_cosine ends at this share of the peak.", least=0)
    rise_steps: int = setting(2000, "one_cycle: steps up.", least=1)
    fall_steps: int | None = setting(None, "one_cycle: steps down. Default: as up.", least=0)
    rise_stairs: int = setting(0, "one_cycle: stairs up. 0 is smooth.", least=0)
    fall_stairs: int | None = setting(None, "one_cycle: stairs down. Default: as up.", least=0)
    interval: int | None = setting(
        None, "The steps over which growth, lr_decay and beta1_growth apply once.", least=1
    )
    lr_decay: float = setting(0.0, "After the cycle: min_lr / (1 + this x intervals).", least=0)
    cycle_beta1: bool = setting(True, "one_cycle moves beta1 against the rate; beta2 is 0.99.")
    beta1_range: tuple[float, float] = setting((0.8, 0.9), "beta1 at the peak and at the foot.")
    beta1_growth: float = setting(0.0, "After the cycle: beta1 x (1 + this x intervals).")
    growth: float = setting(1.0, "range_test: lr x (1 + this x intervals).")
    staircase: bool = setting(False, "range_test counts whole intervals only.")

    def _check(self) -> None:
        self._refuse_unused({"name"} | _SCHEDULE_USES[self.name], f"schedule.name={self.name}")
        if self.name == "range_test" and self.interval is None:
            raise ConfigError("range_test needs schedule.interval. Set it to a number of steps.")


@dataclasses.dataclass(frozen=True)
class Model(Section):
    """The model of `jzero train`. A size left out is that of the named model."""

    prefix = "model."
    name: str = setting("gpt2-tiny", "A named size, to train from scratch.")
    pretrained: str | None = setting(None, "A Hugging Face folder or hub name, in place of name.")
    layers: int | None = setting(None, "Transformer blocks.", least=1)
    width: int | None = setting(None, "Width of the residual stream.", least=1)
    heads: int | None = setting(None, "Attention heads.", least=1)
    vocab_size: int | None = setting(None, "Rows of the embedding.", least=1)
    max_length: int | None = setting(None, "The longest sequence.", least=2)
    dropout: float | None = setting(None, "The rate of every dropout in the model.", least=0)

    def _check(self) -> None:
        if self.pretrained:
            self._refuse_unused({"name", "pretrained", "dropout"}, "model.pretrained")


@dataclasses.dataclass(frozen=True)
class Data(Section):
    """The text of `jzero train`."""

    prefix = "data."
    path: str | None = setting(None, "A text file. Default: Python's language reference.")
    tokenizer: str | None = setting(
        None,
        "bytes, a tokenizer.json, its folder or a hub name. "
        "Default: that of model.pretrained, else bytes.",
    )
    length: int = setting(128, "Tokens in a row.", least=2)
    held_out: float = setting(0.05, "The share of the text, at its end, kept to evaluate.", least=0)

    def _check(self) -> None:
        if self.held_out >= 1:
            raise ConfigError(f"data.held_out is {self.held_out}. Set it under 1, such as 0.05.")


@dataclasses.dataclass(frozen=True)
class Log(Section):
    """What `jzero train` shows."""

    prefix = "log."
    every: int = setting(10, "Steps between progress lines, when not on a terminal.", least=1)
    eval_every: int = setting(100, "Steps between evaluations. 0: only at the end.", least=0)
    eval_batches: int = setting(8, "The most batches in one evaluation.", least=1)
    sample_tokens: int = setting(100, "The most tokens to generate at the end.", least=0)


@dataclasses.dataclass(frozen=True)
class Checkpoint(Section):
    """When `jzero train` saves. It also saves at its end, and when it is told to stop."""

    prefix = "checkpoint."
    every: int = setting(0, "Steps between saves. 0 is off.", least=0)
    every_minutes: float = setting(30.0, "Minutes between saves. 0 is off.", least=0)
    keep: int = setting(3, "How many of the newest checkpoints stay.", least=1)
    keep_every: int = setting(0, "Multiples of this step are saved too, and stay.", least=0)
    weights_from: str | None = setting(
        None, "A checkpoint whose weights start a new run, with a fresh optimizer."
    )


@dataclasses.dataclass(frozen=True)
class Config(Section):
    """All settings. A group may be given as a dict: `Config(zero={"stage": 3})`."""

    seed: int = setting(0, "Decides initial weights, dropout and the order of the data.", least=0)
    steps: int | None = setting(None, "Optimizer steps in the run.", least=1)
    clip_norm: float = setting(0.0, "Clip gradients to this global norm. 0 is off.", least=0)
    recompute: Literal["none", "matmuls", "full"] = setting(
        "none", "What the backward pass computes again: nothing, all but matmul outputs, or all."
    )
    batch: Batch = Batch()
    zero: Zero = Zero()
    pipeline: Pipeline = Pipeline()
    mesh: Mesh = Mesh()
    precision: Precision = Precision()
    loss_scale: LossScale = LossScale()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    model: Model = Model()
    data: Data = Data()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()
    # Keys that a DeepSpeed file left to its caller. `initialize` names them.
    unfilled: tuple[str, ...] = ()

    def _check(self) -> None:
        if self.seed >= 2**32:
            raise ConfigError(f"seed is {self.seed}. Set it under 2**32.")
        if self.precision.dtype != "fp16":
            self.loss_scale._refuse_unused(set(), f"precision.dtype={self.precision.dtype}")

    @classmethod
    def from_deepspeed(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Reads a DeepSpeed config, from a path or a dict."""
        return cls.from_dict(deepspeed.translate(source))
