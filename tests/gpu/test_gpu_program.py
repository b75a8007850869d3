"""How lean the program for a GPU is, on every supported JAX. Nothing runs."""

import math
import re

import gpu_roofline
import jax
import jax.numpy as jnp
import pytest
from gpu_plans import GIB, needs_extra, plan
from reference import offloaded, thorough

import jzero
from jzero import hlo
from jzero.gpu import compile_step
from jzero.gpu.cards import CARDS
from jzero.gpu.roofline import ATTENTION, MATMULS, OTHER, UPDATE, read_roofline

SMALL = jzero.models.Llama(vocab_size=256, max_length=256, width=256, layers=9, heads=2, hidden=256)
BY_HAND = """
%put (a: f32[8,100], b: f32[1,100], i: s32[]) -> f32[8,100] {
  %a = f32[8,100]{1,0} parameter(0)
  %b = f32[1,100]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %new = f32[8,100]{1,0} dynamic-update-slice(%a, %b, %i, %i)
}
%round (state: (f32[8,100])) -> f32[8,100] {
  %stack = f32[8,100]{1,0} parameter(0)
  %row = f32[1,100]{1,0} constant(0)
  %index = s32[] constant(0)
  ROOT %written = f32[8,100]{1,0} fusion(%stack, %row, %index), kind=kLoop, calls=%put
}
ENTRY %main (x: bf16[4096,1024]) -> f32[8,100] {
  %x = bf16[4096,1024]{1,0} parameter(0)
  %y = bf16[4096,4096]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  ROOT %loop = f32[8,100]{1,0} while(%x), body=%round, backend_config={"known_trip_count":{"n":"8"}}
}
"""


def instructions(step):
    return [op for ops in hlo.computations(step.hlo)[1].values() for op in ops]


def test_roofline_of_a_program_counted_by_hand():
    parts, is_whole = read_roofline(BY_HAND, CARDS["h100"])
    assert is_whole and parts[MATMULS].flops == 2 * 4096 * 4096 * 1024
    assert parts[MATMULS].seconds == pytest.approx(parts[MATMULS].flops / 700e12)
    assert (parts[OTHER].kernels, parts[OTHER].nbytes) == (8, 8 * (400 + 4 + 400))
    assert parts[OTHER].seconds == pytest.approx(parts[OTHER].nbytes / 3e12, rel=1e-4)


@needs_extra
def test_7b_reaches_its_roofline():
    step = gpu_roofline.compiled()
    matmuls, update_bytes, tokens = gpu_roofline.figures(step)
    assert 0.999 < matmuls <= 1.005 and 28 < update_bytes <= 34 and tokens >= 13_500
    assert step.roofline.parts[UPDATE].kernels < 60
    assert step.roofline.parts[ATTENTION].kernels == 2 * gpu_roofline.MODEL.layers
    assert step.device_bytes / GIB == pytest.approx(37.4, rel=0.1)
    assert re.search(r"causal .*: cuDNN\nRoofline, an estimate: 60\d ms", str(step))
    # cuDNN's stand-ins take q, k and v, and backward also the result, its gradient and log-sum.
    calls = [
        op for op in instructions(step) if op.kind == "custom-call" and "attention_" in op.source
    ]
    assert {(len(op.operands), len(op.arrays)) for op in calls} == {(3, 2), (6, 3)}


@needs_extra
def test_on_one_gpu_no_matmul_is_repeated_and_no_chunk_of_the_head_pads_its_table():
    model = jzero.models.GPT2(vocab_size=1001, max_length=1000, width=256, layers=4, heads=2)
    step = plan(model, stage=0, length=1000, recompute="none", unroll=0)
    parts, attention = step.roofline.parts, 12 * model.layers * model.width * 1000
    expected = 2 * 1000 * (model.flops_per_token(1000) - attention)
    assert parts[MATMULS].flops == pytest.approx(expected, rel=0.01)
    assert parts[ATTENTION].kernels == 2 * 2 * model.layers
    _, bodies = hlo.computations(step.hlo)
    (chunks,) = (op for op in instructions(step) if op.rounds == 4 and "layers" not in op.source)
    assert not [op for op in bodies[chunks.callees[0]] if "pad" in op.name]


@needs_extra
@pytest.mark.parametrize("kind", ["sums", thorough("recomputed")])
def test_unrolled_layers_move_fewer_bytes_in_the_same_memory(kind):
    """XLA would copy the gradients' sums, or keep the widened weights and what is recomputed."""
    sizes = {"layers": 4, "width": 4096, "hidden": 8192, "heads": 32}
    model, settings = jzero.models.Llama(**vars(SMALL) | sizes), {"recompute": "none"}
    if kind == "recomputed":
        model, _ = jzero.models.with_lora(model, model.init, 8)
        settings = {"recompute": "matmuls", "precision": {"dtype": "bf16", "frozen": "nf4"}}
        settings["batch"] = {"micro": 16, "accumulation": 1}
    loop, unrolled = (plan(model, length=256, unroll=n, **settings) for n in (0, 32))
    assert unrolled.device_bytes < 1.05 * loop.device_bytes
    assert unrolled.roofline.parts[MATMULS].flops <= loop.roofline.parts[MATMULS].flops
    assert unrolled.roofline.parts[MATMULS].nbytes <= loop.roofline.parts[MATMULS].nbytes
    assert unrolled.roofline.parts[OTHER].nbytes < loop.roofline.parts[OTHER].nbytes


@needs_extra
def test_a_packed_row_of_131072_tokens_needs_no_array_of_its_length_squared():
    length, model = 2**17, jzero.models.named("llama3.2-1b", layers=2)
    row = jax.ShapeDtypeStruct((1, length), jnp.int32)
    batch = dict.fromkeys(["input_ids", "segment_ids", "attention_mask"], row)
    config = jzero.Config(precision={"dtype": "bf16"}, recompute="full")
    step = compile_step(model, model.init, batch, config=config)
    assert ": Triton" in step.kernels[0] and step.device_bytes < 32 * GIB
    largest = max(math.prod(x.shape) for op in instructions(step) for x in op.arrays)
    assert largest <= length * model.hidden
    assert step.roofline.is_whole  # no branch, as the plain form would have for each block


@needs_extra
@pytest.mark.parametrize(
    ("gpu", "dtype", "size"),
    [
        ("l4", "fp32", 128),
        thorough("l4", "bf16", 256),
        thorough("a100", "fp16", 128),
        thorough("h100", "bf16", 256),
        thorough("h100", "fp32", 80),
    ],
)
def test_tritons_kernels_fit_the_card(gpu, dtype, size):
    """XLA refuses a kernel that needs more shared memory than the card has."""
    sizes = {"width": 64, "heads": 2, "head_size": size, "hidden": 64, "sliding_window": 99}
    model = jzero.models.Llama(vocab_size=64, max_length=512, layers=1, **sizes)
    step = plan(model, gpu, length=512, precision={"dtype": dtype}, recompute="none")
    assert step.hlo.count('custom_call_target="__gpu$xla.gpu.triton"') == 3


@needs_extra
@pytest.mark.parametrize(("layers", "most"), [(8, 8), thorough(9, 14)])
def test_a_tick_waits_for_the_host_no_more_often_for_more_layers(layers, most):
    """For the busiest stage. Where stages differ, a loop of unknown length does the extra layer."""
    model = jzero.models.Llama(**vars(SMALL) | {"layers": layers})
    step = plan(model, count=2, stage=1, length=256, pipeline={"stages": 2, "split": "uniform"})
    waiting = [op for op in instructions(step) if hlo.waits_for_host(op)]
    assert all("/stage/" in op.source for op in waiting)
    assert sum(1 if op.kind == "conditional" else 2 for op in waiting) <= most


@needs_extra
def test_offloaded_gradients_and_residuals_never_pass_through_the_device_whole():
    model = jzero.models.Llama(**vars(SMALL) | {"layers": 64})
    step = plan(model, length=256, offload=offloaded("cpu", 3, activations="cpu"))
    on_device = [x for op in instructions(step) for x in op.arrays if not x.is_on_host]
    assert not [x for x in on_device if x.shape[:1] == (64,) and x.shape[-2:] == (256, 256)]


@needs_extra
def test_one_setting_makes_the_kernels_deterministic():
    """The embedding's gradient is otherwise a scatter of atomic sums, in any order."""

    def atomic_sums(**settings):
        step = plan(jzero.models.Llama(**vars(SMALL) | {"layers": 1}), length=256, **settings)
        scatters = [op for op in instructions(step) if op.kind == "scatter"]
        return [op for op in scatters if "unique_indices=true" not in op.rest]

    assert atomic_sums() and not atomic_sums(deterministic=True)
