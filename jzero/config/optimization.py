"""The settings of the arithmetic: precision, compression, the optimizer and its schedule."""

import dataclasses
import re
from typing import Literal

from jzero.config.code import Code
from jzero.config.section import Section, convert, setting
from jzero.errors import ConfigError

DType = Literal["fp32", "bf16", "fp16"]


@dataclasses.dataclass(frozen=True)
class Precision(Section):
    prefix = "precision."
    dtype: DType = setting("fp32", "The compute type.")
    master: Literal["fp32", "bf16"] = setting(
        "fp32", "Master weights. With bf16 the weights are their own, and round stochastically."
    )
    grad_dtype: DType = setting("fp32", "Gradient accumulation type.")
    reduce_dtype: DType | None = setting(
        None,
        "Gradient communication type. Default: each parameter's compute type, "
        "but summed in fp32 with fp8, int8 moments or bf16 masters, unless grad_dtype or "
        "compression rounds them anyway.",
    )
    keep_fp32: tuple[str, ...] = setting(
        (), "Globs of parameters that compute in fp32, such as *norm."
    )
    frozen: Literal["int8", "nf4"] | None = setting(
        None, "How frozen matrices are stored and gathered. Default: in the compute type."
    )
    max_skips: int = setting(
        20, "Stop after this many non-finite steps in a row, unless the scale can fall.", least=1
    )
    locate_non_finite: bool = setting(
        False, "Warn of the layer that made a skipped step's first infinity or NaN. Slower."
    )
    matmul: Literal["tf32", "fp8"] | None = setting(
        None, "tf32 allows TF32 on GPUs. fp8 is for the layers' matmuls. Default: full precision."
    )
    fp8_exclude: tuple[str, ...] = setting(
        (), "Globs of weights whose matmuls stay in the compute type under fp8."
    )

    def _check(self) -> None:
        if self.matmul != "fp8":
            self._refuse("fp8_exclude", f"precision.matmul={self.matmul}")
        if self.master == "bf16" and self.dtype != "bf16":
            raise ConfigError(
                f"precision.master=bf16 makes the compute-type weights their own masters, but "
                f"precision.dtype is {self.dtype}. Set it to bf16, or leave precision.master out."
            )


@dataclasses.dataclass(frozen=True)
class LossScale(Section):
    """The settings of the loss scale, for fp16 only."""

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


@dataclasses.dataclass(frozen=True)
class Compress(Section):
    """The settings of ZeRO++. The 1-bit optimizers are chosen by `optimizer.name`."""

    prefix = "compress."
    weights: Literal["none", "int8"] = setting("none", "Quantization of weight all-gathers.")
    frozen_weights: Literal["none", "int8"] = setting(
        "none", "The same for frozen weights alone, at stage 3."
    )
    gradients: Literal["none", "int8", "int4"] = setting(
        "none", "Quantization of gradients between hosts."
    )
    host_size: int = setting(
        1, "Neighbouring shards on a fast link, which first sum their gradients exactly.", least=1
    )
    second_copy: bool = setting(
        False, "At stage 3, keep a sharded copy of the weights on each host."
    )

    def _check(self) -> None:
        if self.second_copy and self.host_size == 1:
            raise ConfigError(
                "compress.second_copy is sharded within a host. "
                "Set compress.host_size to the number of shards that one host holds."
            )


_ONE_BIT = {"betas", "eps", "freeze_step", "bias_correction"}
_OPTIMIZER_USES = {
    "adam": {"betas", "eps", "bias_correction", "amsgrad"},
    "adamw": {"betas", "eps", "bias_correction", "amsgrad"},
    "lamb": {"betas", "eps", "bias_correction", "min_trust", "max_trust", "eps_inside_sqrt"},
    "lion": {"betas"},
    "adagrad": {"eps"},
    "sgd": {"momentum", "nesterov"},
    "muon": {"momentum", "adam_lr", "betas", "eps"},
    "onebit_adam": _ONE_BIT,
    "onebit_lamb": _ONE_BIT
    | {"min_trust", "max_trust", "trust_beta"}
    | {"min_factor", "max_factor", "factor_change"},
    "zero_one_adam": _ONE_BIT | {"variance_doubling", "sync_doubling", "max_sync_interval"},
}


@dataclasses.dataclass(frozen=True)
class Optimizer(Section):
    prefix = "optimizer."
    name: Literal[
        "adam",
        "adamw",
        "lamb",
        "lion",
        "adagrad",
        "sgd",
        "muon",
        "onebit_adam",
        "onebit_lamb",
        "zero_one_adam",
    ] = setting("adamw", "adam adds the weight decay to the gradient; adamw decouples it.")
    factory: Code | None = setting(
        None, "In place of name: any optax optimizer, such as optax:adafactor."
    )
    lr: float = setting(1e-3, "The learning rate; the peak, under a schedule.", least=0)
    weight_decay: float = setting(0.0, "Weight decay.", least=0)
    decay_matrices_only: bool = setting(False, "Spare biases and norm scales the decay.")
    lr_by_path: tuple[str, ...] = setting(
        (), "Other peak rates, as glob=rate, such as embed=1e-5. The last match wins."
    )
    decay_by_path: tuple[str, ...] = setting(
        (), "Other weight decays, such as *norm=0. They win over decay_matrices_only."
    )
    stacks: tuple[str, ...] = setting(
        (), "Globs of a loss function's stacked layers, such as blocks, or blocks:1 for axis 1."
    )
    by_expert: bool | None = setting(
        None,
        "Whether muon and decay_matrices_only take arrays under `experts` expert by expert. "
        "Default: for built-in models.",
    )
    state_dtype: Literal["fp32", "bf16", "int8"] = setting(
        "fp32", "How any optimizer's moments are stored. They round stochastically."
    )
    betas: tuple[float, float] = setting((0.9, 0.999), "Decay rates of the moments.")
    eps: float | None = setting(
        None, "Added to the root of the second moment. Default: 1e-8; adagrad 1e-10.", least=0
    )
    amsgrad: bool = setting(False, "adam and adamw: divide by the highest second moment so far.")
    eps_inside_sqrt: bool = setting(False, "lamb: add eps to the second moment, under the root.")
    momentum: float | None = setting(None, "For sgd (default 0) and muon (0.95).", least=0)
    nesterov: bool = setting(False, "Nesterov momentum, for sgd.")
    min_trust: float = setting(0.01, "The lowest trust ratio, for both lambs.", least=0)
    max_trust: float = setting(10.0, "The highest trust ratio, for both lambs.", least=0)
    adam_lr: float | None = setting(
        None, "For muon: the peak rate of the tensors that Adam updates. Default: lr.", least=0
    )
    freeze_step: int = setting(
        100000, "1-bit optimizers: the updates after which the second moment freezes.", least=1
    )
    bias_correction: bool = setting(True, "Bias correction, for every adam and lamb.")
    trust_beta: float = setting(0.9, "onebit_lamb: decay rate of the mean trust ratio.", least=0)
    min_factor: float = setting(0.5, "onebit_lamb: the lowest factor on the frozen ratio.", least=0)
    max_factor: float = setting(4.0, "onebit_lamb: the highest factor.", least=0)
    factor_change: float = setting(
        0.1, "onebit_lamb: the share by which the factor may change in a step.", least=0
    )
    variance_doubling: int = setting(
        16, "zero_one_adam: exact steps until the interval between them doubles.", least=1
    )
    sync_doubling: int = setting(
        32678, "zero_one_adam: steps until the interval between syncs doubles.", least=1
    )
    max_sync_interval: int = setting(16, "zero_one_adam: the longest such interval.", least=1)

    @property
    def is_one_bit(self) -> bool:
        return "freeze_step" in _OPTIMIZER_USES[self.name]

    @property
    def stack_axes(self) -> list[tuple[str, int]]:
        """Each of `stacks` as a glob and an axis."""
        parts = (re.fullmatch(r"(.*):(-?\d+)", name) for name in self.stacks)
        pairs = zip(self.stacks, parts, strict=True)
        return [(part[1], int(part[2])) if part else (name, 0) for name, part in pairs]

    def groups(self, name: str) -> list[tuple[str, float]]:
        """Each entry of `lr_by_path` or `decay_by_path` as a glob and a number."""
        found = []
        for entry in getattr(self, name):
            glob, _, text = entry.rpartition("=")
            number = convert(text, float, f"In optimizer.{name}, the value") if glob else -1
            if number < 0:
                raise ConfigError(
                    f"optimizer.{name} has {entry!r:.80}. Give a glob and a number of 0 or more, "
                    "as in embed=1e-5."
                )
            found.append((glob.strip(), number))
        return found

    def _check(self) -> None:
        self.groups("decay_by_path")
        if self.groups("lr_by_path") and not self.lr:
            raise ConfigError(
                "optimizer.lr_by_path follows the schedule of optimizer.lr, which is 0. Raise it. "
                "To hold the other parameters still, start lr_by_path with *=0."
            )
        if self.factory:
            self._refuse_unused({"factory", "lr", "state_dtype"}, "optimizer.factory")
        common = {"name", "factory", "lr", "weight_decay", "decay_matrices_only"}
        common |= {"lr_by_path", "decay_by_path", "stacks", "by_expert", "state_dtype"}
        self._refuse_unused(common | _OPTIMIZER_USES[self.name], f"optimizer.name={self.name}")
        if self.name == "sgd" and not self.momentum:
            self._refuse("state_dtype", "optimizer.name=sgd and optimizer.momentum=0")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"optimizer.betas is {self.betas}. Each must be from 0 to under 1.")
        if self.eps == 0:
            raise ConfigError("optimizer.eps is 0, which turns a zero gradient into NaN. Use 1e-8.")
        for name in ("trust", "factor"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low > high:
                raise ConfigError(
                    f"optimizer.min_{name}={low} is above max_{name}={high}. "
                    "Lower the one or raise the other."
                )
        if self.max_sync_interval == 1:
            self._refuse("sync_doubling", "optimizer.max_sync_interval=1")
        if self.trust_beta >= 1:
            raise ConfigError(f"optimizer.trust_beta is {self.trust_beta}. Set it under 1.")
        if self.nesterov and not self.momentum:
            raise ConfigError("optimizer.nesterov needs a momentum. Set optimizer.momentum=0.9.")


_WARMUP = {"warmup_steps", "warmup_ratio", "warmup_shape"}
_SCHEDULE_USES = {
    "constant": set(),
    "warmup": _WARMUP | {"min_lr"},
    "warmup_decay": _WARMUP | {"min_lr", "total_steps"},
    "warmup_stable_decay": _WARMUP | {"min_lr", "total_steps", "decay_ratio", "decay_shape"},
    "warmup_cosine": _WARMUP | {"total_steps", "first_ratio", "final_ratio"},
    "one_cycle": {"min_lr", "rise_steps", "fall_steps", "rise_stairs", "fall_stairs"}
    | {"interval", "lr_decay", "cycle_beta1", "beta1_range", "beta1_growth"},
    "range_test": {"interval", "growth", "staircase"},
}


@dataclasses.dataclass(frozen=True)
class Schedule(Section):
    """The rate's schedule. Its steps count applied updates, not skipped ones."""

    prefix = "schedule."
    name: Literal[
        "constant",
        "warmup",
        "warmup_decay",
        "warmup_cosine",
        "warmup_stable_decay",
        "one_cycle",
        "range_test",
    ] = setting("constant", "The shape. optimizer.lr is its peak; for range_test, its start.")
    min_lr: float = setting(0.0, "The lowest rate of the warm-up or cycle.", least=0)
    warmup_steps: int = setting(1000, "Length of the warm-up. Under 2 counts as 2.", least=0)
    warmup_ratio: float | None = setting(
        None, "In place of warmup_steps: the warm-up's share of the run.", least=0
    )
    warmup_shape: Literal["log", "linear"] = setting("log", "How the warm-up rises.")
    total_steps: int | None = setting(None, "Where the decay ends. Default: steps.", least=1)
    decay_ratio: float = setting(0.2, "warmup_stable_decay: the decay's share of the run.", least=0)
    decay_shape: Literal["linear", "cosine", "sqrt"] = setting(
        "linear", "warmup_stable_decay: how it falls to min_lr. sqrt is 1 - sqrt(progress)."
    )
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
        for name in ("warmup_ratio", "decay_ratio"):
            if (share := getattr(self, name) or 0) > 1:
                raise ConfigError(f"schedule.{name} is {share}. Set it from 0 to 1, such as 0.1.")
        if self.warmup_ratio is not None:
            self._refuse("warmup_steps", f"schedule.warmup_ratio={self.warmup_ratio}")
        if self.name == "range_test" and self.interval is None:
            raise ConfigError("range_test needs schedule.interval. Set it to a number of steps.")
