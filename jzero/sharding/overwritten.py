"""State whose new value comes back as its gradient, as the scales of Flax's fp8 layers do."""

import dataclasses

from jzero.config.schema import Config
from jzero.errors import ConfigError
from jzero.sharding.specs import FP32, ParamSpec

_COLLECTION = "_overwrite_with_gradient"


def is_overwritten(path: str) -> bool:
    return _COLLECTION in path.split("/")


def overwritten_spec(param: ParamSpec, config: Config) -> ParamSpec:
    """Marks such a leaf, unless it is frozen. It is small, so it stays in fp32 and out of ZeRO."""
    if not (param.trainable and is_overwritten(param.path)):
        return param
    if config.optimizer.is_one_bit:
        raise ConfigError(
            f"optimizer.name={config.optimizer.name} would compress {param.path!r}, which is state "
            "that its gradient overwrites. Use another optimizer, or layers without fp8."
        )
    return dataclasses.replace(
        param.with_specs(lambda spec: spec.without(*param.zero_over)),
        dtype=FP32,
        grad_dtype=FP32,
        reduce_dtype=FP32,
        zero_over=(),
        gathers_once=False,
        is_exact=True,
        is_overwritten=True,
        rounds_sum=False,
        is_rounded=False,
    )
