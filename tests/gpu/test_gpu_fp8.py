"""fp8 in the program for a GPU. Nothing runs."""

import collections
import re

import gpu_roofline
import pytest
from gpu_plans import needs_extra, plan

import jzero
from jzero import hlo
from jzero.gpu.roofline import EXPERTS
from jzero.gpu.transfers import hidden_share, read_transfers

pytestmark = needs_extra
FP8 = {"dtype": "bf16", "matmul": "fp8"}
NVLINK = 300e9  # bytes a second, which is two thirds of the data sheet's


def in_layers(step):
    ops = (op for ops in hlo.computations(step.hlo)[1].values() for op in ops)
    return [op for op in ops if re.search(r"/layers\d", op.source)]


@pytest.mark.thorough
def test_7b_has_only_fp8_matmuls_in_its_layers_and_is_faster_in_no_more_memory():
    wide, step = gpu_roofline.compiled(), gpu_roofline.compiled(matmul="fp8")
    matmuls = [op for op in in_layers(step) if "_contracting_dim" in op.rest]
    targets = collections.Counter(re.findall(r'target="(.*?)"', " ".join(x.rest for x in matmuls)))
    # Seven matrices with three products each, and two layers in a loop's round.
    assert targets == {"__cublas$lt$matmul$f8": 7 * 3 * 2} and len(matmuls) == targets.total()
    gathers = (op for op in in_layers(step) if op.kind.startswith("all-gather"))
    assert {x.dtype for op in gathers for x in op.arrays if x.nbytes > 2**20} == {"u8"}
    assert step.device_bytes <= wide.device_bytes
    sent = [x for x in read_transfers(step.hlo) if x.in_layer_loop]
    assert hidden_share(x for x in sent if x.kind == "all-gather") > 0.99
    # XLA puts one matrix's gradient beside element-wise kernels only. Say that those hide nothing.
    exposed = sum(x.nbytes for x in sent if not x.is_hidden)
    assert exposed < 1.01 * 2 * 32 * 4096 * 11008
    assert wide.roofline.seconds >= 1.25 * (step.roofline.seconds + exposed / NVLINK)
    assert "Matmuls for weights: fp8, except lm_head" in str(step)


@pytest.mark.parametrize("gpu", ["h100", "l4"])
@pytest.mark.thorough
def test_the_experts_kernels_compile_in_fp8(gpu):
    sizes = {"vocab_size": 256, "max_length": 512, "width": 256, "layers": 1, "heads": 2}
    model = jzero.models.Mixture(**sizes, hidden=512, experts=4, top_k=2)
    step = plan(model, gpu, length=512, precision=FP8, recompute="none")
    assert "experts in float8_e4m3fn: Triton" in step.kernels
    assert step.roofline.parts[EXPERTS].kernels == 2 * 3 * 3  # micro-batches, matrices, products
    assert not [line for line in step.kernels if "bfloat16: Triton" in line]


def test_a_card_without_fp8_is_refused():
    model = jzero.models.named("gpt2-tiny")
    with pytest.raises(jzero.ConfigError, match=r"A100.* has no fp8"):
        plan(model, "a100", length=32, precision=FP8)


@pytest.mark.thorough
def test_tensor_parallelism_sums_the_gradient_of_a_sublayers_input_once():
    model = jzero.models.named("llama3.2-1b", layers=1)
    settings = {"length": 512, "mesh": {"tensor": 2}, "recompute": "none"}
    wide, step = (plan(model, "h100", 2, precision=x, **settings) for x in ({"dtype": "bf16"}, FP8))

    def large_sums(step):
        sums = (x for x in read_transfers(step.hlo) if "reduce" in x.kind and x.nbytes > 2**18)
        return sorted((x.kind, x.nbytes) for x in sums)

    assert large_sums(step) == large_sums(wide) != []
    matmuls = [op for op in in_layers(step) if "_contracting_dim" in op.rest]
    assert matmuls and all("__cublas$lt$matmul$f8" in op.rest for op in matmuls)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("gpus", "kind", "dtype"), [(8, "all-to-all", "bf16"), (16, "reduce-scatter", "f32")]
)
def test_gradients_go_straight_to_their_owners_only_among_a_few(gpus, kind, dtype):
    step = plan(jzero.models.named("gpt2-tiny"), "h100", gpus, length=32, precision=FP8)
    sums = [x for x in read_transfers(step.hlo) if x.in_layer_loop and x.kind != "all-gather"]
    assert {(x.kind, *x.dtypes) for x in sums} == {(kind, dtype)}
