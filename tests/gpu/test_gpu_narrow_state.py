"""bf16 masters and int8 moments, compiled for a GPU that is only described."""

import re

import jax
import jax.numpy as jnp
import pytest
from gpu_plans import GIB, LENGTH, needs_extra

import jzero
from jzero.gpu import compile_step


@needs_extra
@pytest.mark.thorough
def test_8b_trains_in_full_on_one_gpu():
    model = jzero.models.named("llama3.1-8b")
    config = jzero.Config(
        precision={"dtype": "bf16", "master": "bf16", "grad_dtype": "bf16"},
        optimizer={"state_dtype": "int8"},
        batch={"micro": 1, "accumulation": 2},
        recompute="full",
        clip_norm=1,
    )
    tokens = {"input_ids": jax.ShapeDtypeStruct((2, LENGTH), jnp.int32)}
    step = compile_step(model, model.init, tokens, "h100", 1, config)
    assert 6 * step.layout.parameters < step.device_bytes <= 56 * GIB


@pytest.mark.thorough
@needs_extra
def test_cublas_rounds_each_micro_batchs_gradient_before_it_is_added():
    """Or one device would sum other terms than several do."""

    def loss(params, batch, key):
        return jnp.mean(jnp.tanh(batch["x"].astype(jnp.bfloat16) @ params["w"]).astype("f4"))

    def results(state_dtype):
        settings = {"optimizer": {"state_dtype": state_dtype}, "precision": {"dtype": "bf16"}}
        config = jzero.Config(batch={"micro": 128, "size": 512}, **settings)
        params, x = (jax.ShapeDtypeStruct((512, 512), jnp.float32),) * 2
        text = compile_step(loss, {"w": params}, {"x": x}, "h100", 1, config).hlo
        return set(re.findall(r'= \(?(\w+)\[.*custom_call_target="__cublas', text))

    assert (results("fp32"), results("int8")) == ({"bf16", "f32"}, {"bf16"})
