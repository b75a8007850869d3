"""How far each lossy setting's weights are from one device's, beside how far plain bf16's are."""

import functools

import jax
import numpy as np
import optax
import pytest
from fp8_reference import off_by
from reference import MLP, make_engine, mlp_params, train

import jzero

LLAMA = jzero.models.Llama(vocab_size=64, max_length=16, width=64, layers=2, heads=2, hidden=128)
TOKENS = [{"input_ids": np.random.default_rng(i).integers(64, size=(8, 16))} for i in range(5)]
SGD = optax.sgd(0.3, momentum=0.9)  # Adam would hide a gradient of the wrong scale
AS_NEAR = 1.25  # times bf16's distance, which is itself one draw of the noise


def in_mlp(path):
    return "mlp" in path and path.endswith("kernel")


SETTINGS = {
    "bf16": {},
    "fp8": {"precision": {"matmul": "fp8"}},
    "int8 moments": {"state_dtype": "int8"},
    "bf16 moments": {"state_dtype": "bf16"},
    "bf16 masters": {"precision": {"master": "bf16"}},
    "nf4 base": {"precision": {"frozen": "nf4"}, "frozen": in_mlp},
    "int8 base": {"precision": {"frozen": "int8"}, "frozen": in_mlp},
    "all narrow": {"precision": {"master": "bf16", "grad_dtype": "bf16"}, "state_dtype": "int8"},
}
LAYOUTS = {
    "one device": {"stage": 0, "devices": 1},
    "zero3": {"stage": 3, "devices": 4},
    # With two shards, or bf16 would sum nothing over devices.
    "pipeline": {"stage": 1, "devices": 4, "pipeline": {"stages": 2}},
    "tensor": {"stage": 0, "devices": 2, "mesh": {"tensor": 2}},
    "recomputed": {"stage": 0, "devices": 1, "recompute": "full"},
}
COARSE = ("fp8", "int8 moments", "bf16 masters")


def in_bf16(settings):
    return settings | {"precision": {"dtype": "bf16"} | settings.get("precision", {})}


@functools.cache
def trained(setting, layout):
    """The weights before and after, and each step's loss and gradient norm."""
    engine = make_engine(LLAMA, SGD, micro=2, **in_bf16(SETTINGS[setting]), **LAYOUTS[layout])
    params = LLAMA.init(jax.random.key(0))
    state, history = train(engine, params, TOKENS)
    both = engine.params(engine.init(params)), engine.params(state)
    return *jax.tree.map(lambda x: np.asarray(x, "f4"), both), history


def distance(setting, layout):
    """From one device's weights, as a share of how far those moved."""
    start, expected, figures = trained(setting, "one device")
    _, found, history = trained(setting, layout)
    np.testing.assert_allclose(history[:, 0], figures[:, 0], rtol=1e-3)
    return off_by(found, expected, start)


def case(setting, layout):
    is_quick = layout == "zero3" and setting in ("fp8", "bf16 masters")
    return pytest.param(setting, layout, marks=[] if is_quick else [pytest.mark.thorough])


@pytest.mark.parametrize(
    ("setting", "layout"),
    [
        case(setting, layout)
        for setting in [*SETTINGS][1:-1]
        for layout in ("zero3", "pipeline", "tensor")
        if not (layout == "tensor" and setting in COARSE)
    ],
)
def test_layouts_agree_as_nearly_as_in_bf16(setting, layout):
    assert distance(setting, layout) <= AS_NEAR * distance("bf16", layout) < 0.01


@pytest.mark.thorough
@pytest.mark.parametrize("setting", COARSE)
def test_tensor_parallelism_moves_the_weights_less_than_a_coarse_setting_does(setting):
    """These are further off than bf16 is: they magnify the noise of sums within a layer."""
    start, expected, _ = trained(setting, "one device")
    assert distance(setting, "tensor") < off_by(trained("bf16", "one device")[1], expected, start)


@pytest.mark.thorough
@pytest.mark.parametrize("setting", ["fp8", "all narrow"])
def test_recomputation_changes_nothing(setting):
    """XLA would skip the rounding of a value that it does not store."""
    assert distance(setting, "recomputed") < 0.1 * distance("bf16", "zero3")


FP8 = {"matmul": "fp8"}


@pytest.mark.parametrize(
    ("settings", "summed_in"),
    [
        *((SETTINGS[name], "float32") for name in COARSE),
        ({"precision": FP8 | {"dtype": "fp16"}}, "float32"),
        ({}, "bfloat16"),
        (SETTINGS["bf16 moments"], "bfloat16"),
        ({"precision": FP8 | {"reduce_dtype": "bf16"}}, "bfloat16"),
        ({"precision": FP8 | {"grad_dtype": "bf16"}}, "bfloat16"),
        ({"precision": FP8, "compress": {"gradients": "int8"}}, "bfloat16"),
    ],
    ids=str,
)
def test_gradients_are_summed_in_fp32_only_where_that_helps_and_is_left_open(settings, summed_in):
    engine = make_engine(MLP, SGD, devices=2, **in_bf16(settings))
    engine.init(jax.eval_shape(mlp_params))
    assert {param.reduce_dtype.name for param in engine.layout.tensors} == {summed_in}


@pytest.mark.parametrize(("stage", "like"), [(1, "fp32"), (2, "bf16"), (3, "bf16")])
def test_a_micro_batchs_gradients_are_widened_only_on_arrival(stage, like):
    def sent(**precision):
        engine = make_engine(LLAMA, SGD, stage, 4, **in_bf16({"precision": precision}))
        return engine.traffic(engine.init(LLAMA.param_shapes()), TOKENS[0]).total

    assert sent(master="bf16") == sent(reduce_dtype=like)
