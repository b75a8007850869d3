"""The planner, against the GPU compiler's recorded figures, the paper, and the engine."""

import dataclasses
import itertools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import GOLDEN, ROOT, golden

import jzero
from jzero.cli.main import main
from jzero.gpu.cards import CARDS
from jzero.pipeline.schedules import make_table
from jzero.planner import estimate, machine, speed
from jzero.planner.anatomy import Anatomy
from jzero.planner.results import flags_for
from jzero.training import summary

COMPILED = json.loads((ROOT / "benchmarks" / "planner.json").read_text())["tuned"]
TINY = jzero.models.named("gpt2-tiny", layers=4)


def row(length):
    return {"input_ids": jax.ShapeDtypeStruct((1, length), np.int32)}


def one_tensor(count):
    """A chain of `count` parameters, with next to no activations."""
    layer = jzero.Segment(lambda p, x, *_: x + p["w"][0, 0], repeat="w")
    ends = jzero.Segment(lambda p, _, batch, key: batch), jzero.Segment(lambda p, x, *_: x.sum())
    shapes = {"w": jax.ShapeDtypeStruct((count // 10**8, 6400, 15625), np.float32)}
    return jzero.Chain([ends[0], layer, ends[1]]), shapes, np.zeros((1, 1), np.float32)


def state_bytes(count, gpus, **settings):
    config = jzero.Config(**settings)
    found = estimate.of(Anatomy(*one_tensor(count), config), machine.describe(gpus=gpus), config)
    return sum(found.device[kind] for kind in ("parameters", "gradients", "optimizer")), found.host


@pytest.mark.parametrize("case", COMPILED, ids=lambda case: case["model"])
@pytest.mark.sampled(2)
def test_memory_is_within_a_tenth_of_the_gpu_compilers(case):
    model, config = jzero.models.named(case["model"]), jzero.Config(**case["config"])
    model = dataclasses.replace(model, max_length=max(model.max_length, case["length"]))
    anatomy = Anatomy(model, model.param_shapes(), row(case["length"]), config)
    found = estimate.of(anatomy, machine.describe(gpus=case["gpus"]), config)
    assert found.device_total == pytest.approx(case["device_bytes"], rel=0.1)
    assert found.host == pytest.approx(case["host_bytes"] * min(case["gpus"], 8), rel=0.1)


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_table_of_the_zero_paper(stage, gigabytes):
    precision = {"dtype": "fp16", "grad_dtype": "fp16"}
    found, _ = state_bytes(7_500_000_000, 64, zero={"stage": stage}, precision=precision)
    assert round(found / 1e9, 1) == gigabytes


def test_a_narrow_state_takes_six_bytes():
    precision = {"dtype": "bf16", "master": "bf16", "grad_dtype": "bf16"}
    found, _ = state_bytes(10**9, 1, precision=precision, optimizer={"state_dtype": "int8"})
    assert found == pytest.approx(6e9, rel=1e-3)


@pytest.mark.thorough
def test_deepspeeds_estimates_differ_only_as_the_manual_says():
    for case in golden("memory_estimates.json"):
        given, stage = case["args"], case["stage"]
        count, gpus = given["total_params"], given["num_gpus_per_node"] * given["num_nodes"]
        if given.get("zero_init"):  # that changes only the host's figure
            continue
        offload = dict.fromkeys(("optimizer", "gradients"), "cpu") if given["cpu_offload"] else {}
        offload |= {"params": "cpu"} if given.get("cpu_offload_params") else {}
        settings = {"zero": {"stage": stage}, "precision": {"dtype": "fp16"}, "offload": offload}
        settings["batch"] = {"accumulation": 2}  # a lone term would wait in 16 bits
        found, host = state_bytes(count, gpus, **settings)
        if offload and gpus == 1:
            assert 1.5 * host == pytest.approx(case["cpu_bytes"], rel=1e-3), case
        working = 4 * given.get("largest_layer_params", 0)
        # At stage 2 it counts a 16-bit shard of the gradient beside the fp32 one.
        extra = 2 * count / gpus if stage == 2 and not offload else 0
        assert found + working + extra == pytest.approx(case["gpu_bytes"], rel=1e-3), case


@pytest.mark.parametrize("name", ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"])
def test_slots_and_idle_share_are_those_of_the_whole_table(name):
    sizes = [(2, 2), (2, 16), (4, 8), (4, 24), (3, 21)]
    for (stages, count), ahead in itertools.product(sizes, {True, name != "1f1b"}):
        chunks = stages * (1 + (name in ("interleaved", "zbv")))
        table = make_table(name, stages, chunks, count, ahead=ahead)
        slots, idle = estimate._schedule(name, stages, chunks, count, ahead)
        assert (slots, idle) == (table.slots, pytest.approx(table.idle_share))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "settings",
    [
        *({"zero": {"stage": stage}} for stage in (1, 2, 3)),
        {"zero": {"stage": 1}, "precision": {"dtype": "bf16", "reduce_dtype": "fp32"}},
        {"zero": {"stage": 3}, "mesh": {"shard": 4}},
        {"zero": {"stage": 2}, "precision": {"dtype": "bf16", "master": "bf16"}},
        {"zero": {"stage": 1}, "pipeline": {"stages": 2}},
        {"pipeline": {"stages": 2, "schedule": "interleaved"}},
    ],
)
def test_traffic_is_that_of_the_program(settings):
    config = jzero.Config(batch={"micro": 1, "accumulation": 32}, **settings)
    engine = jzero.initialize(TINY, config=config)
    batch = {"input_ids": np.zeros((256 // config.pipeline.stages, 64), int)}
    sent = engine.traffic(engine.init(TINY.param_shapes()), batch)
    anatomy = Anatomy(TINY, TINY.param_shapes(), row(64), config)
    found = estimate.of(anatomy, machine.describe(gpus=8), config)
    assert found.links["inside a host"] == pytest.approx(sent.total, rel=0.1)


def test_stages_with_nothing_to_shard_are_one_choice():
    found = jzero.plan(TINY, gpus=2, length=64, rows=2)
    stages = [c.config.zero.stage for c in found.choices if c.config.mesh.tensor == 2]
    assert stages == [0]


@pytest.mark.thorough
def test_choices_fit_are_ranked_and_keep_to_fast_links():
    found = jzero.plan("llama2-70b", gpus=32, gpu="a100", length=4096, network_gb_per_s=2)
    speeds = [choice.tokens_per_s for choice in found.choices if not choice.host_bytes]
    assert found.fits and speeds == pytest.approx(sorted(speeds, reverse=True), rel=0.01)
    assert all(sum(c.device_bytes.values()) <= 0.92 * 81050 * 2**20 for c in found.choices)
    assert found.config.pipeline.stages > 1  # 2 GB/s between hosts is too slow for ZeRO-3
    assert "tokens/s, estimated" in str(found) and "<table>" in found._repr_html_()


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "gpus", "rows"), [("llama2-7b", 8, 128), ("llama2-70b", 64, 512)])
def test_first_choice_has_no_offload_and_room_to_overlap(name, gpus, rows):
    found = jzero.plan(name, gpus=gpus, rows=rows, length=4096)
    assert not found.best.host_bytes and found.config.recompute == "none"
    assert sum(found.best.device_bytes.values()) < 0.8 * found.machine.gpu_bytes


@pytest.mark.thorough
def test_a_trillion_parameters_on_4096_gpus():
    sizes = {"width": 25600, "layers": 128, "heads": 200, "hidden": 84480}
    found = jzero.plan(jzero.models.named("llama3.1-70b", **sizes), gpus=4096, length=4096)
    assert found.parameters > 1e12 and found.fits
    assert sum(array.nbytes for array in jax.live_arrays()) < 2**30


def test_a_plain_loss_function_is_planned_as_it_is_cut():
    def loss(params, batch, key):
        for w in params:
            batch = jnp.tanh(batch.astype(w.dtype) @ w)
        return batch.reshape(-1).sum()  # whose trace holds for one number of rows

    params = [jax.ShapeDtypeStruct((8192, 8192), np.float32)] * 32
    found = jzero.plan(loss, params, np.zeros((64, 8192), np.float32), gpu="l4", host_gib=64)
    assert found.config.offload.optimizer == "cpu" and "rows/s" in str(found)
    assert found.choices[0].device_bytes["working"] < 2**30  # of 4 GiB of weights


def test_what_is_short_is_named(capsys):
    given = ["plan", "--model=llama2-7b", "--gpu=t4", "--batch=1", "--length=256"]
    assert main([*given, "--host_gib=12"]) == 1
    shown = " ".join(capsys.readouterr().out.split())
    assert "in fp16" in shown and "Nothing fits. The GPUs would do" in shown
    assert "on each GPU." not in shown
    needed = int(re.search(r"Use hosts with (\d+) GiB", shown)[1])
    assert main([*given, f"--host_gib={needed}"]) == 0
    assert "Nothing" not in capsys.readouterr().out


@pytest.mark.thorough
def test_a_gpu_that_is_too_small_is_named():
    found = jzero.plan("llama2-7b", gpu="t4", gpu_gib=0.5, host_gib=500, rows=1, length=256)
    with pytest.raises(jzero.JzeroError, match=r"lacks [\d.]+ .iB on each GPU\. "):
        _ = found.config


@pytest.mark.thorough
@pytest.mark.parametrize(("gpus", "length", "gib"), [(1, 655_360, 43.2), (8, 4_194_304, 50.1)])
def test_a_long_row_fits_in_tiles(gpus, length, gib):
    """`gib` is the compiler's figure with everything offloaded."""
    model = jzero.models.named("llama3.1-8b", max_length=length)
    assert jzero.plan(model, length=length, rows=1, gpus=gpus, host_gib=2048).config.recompute
    offload = dict.fromkeys(("optimizer", "gradients", "params", "activations"), "cpu")
    layout = {"zero": {"stage": 3}, "mesh": {"context": gpus}, "recompute": "full"}
    config = jzero.Config(precision={"dtype": "bf16"}, offload=offload, **layout)
    anatomy = Anatomy(model, model.param_shapes(), row(length), config)
    found = estimate.of(anatomy, machine.describe(gpus=gpus), config)
    assert found.device_total == pytest.approx(gib * 2**30, rel=0.1)


def test_an_unknown_card_has_no_speed():
    found = jzero.plan(TINY, gpu="mi300", gpu_gib=16, rows=1)
    assert found.choices[0].tokens_per_s is None and found.config.recompute == "none"
    assert "tokens/s" not in str(found) and "speed is not known" in " ".join(str(found).split())
    assert "tokens/s" in str(jzero.plan(TINY, gpu="mi300", gpu_gib=16, rows=1, tflops=99))


@pytest.mark.parametrize("gpu", CARDS)
def test_each_card_has_a_peak_that_suits_its_roofline(gpu):
    reached = speed.MATMUL_SHARE * machine.describe(gpu).flops / 1e12
    assert reached == pytest.approx(CARDS[gpu].matmul_tflops, rel=0.02)


def test_a_lossy_choice_is_first_only_if_nothing_exact_fits():
    model = one_tensor(10**9)  # 16.8 GiB, and 13.0 with bf16 moments
    roomy = jzero.plan(*model, gpu="l4", gpu_gib=16, host_gib=64)
    assert roomy.config.offload.optimizer == "cpu" and not any(c.lossy for c in roomy.choices)
    assert roomy.lossy[0].lossy == ("optimizer.state_dtype",) and "lossy 1" in str(roomy)

    tight = jzero.plan(*model, gpu="l4", gpu_gib=16, host_gib=1)
    assert "Nothing exact fits" in str(tight) and "#1 lossy" in str(tight)
    assert json.loads(tight.to_json())["choices"][0]["settings"]["optimizer.state_dtype"] == "bf16"
    with pytest.warns(jzero.JzeroWarning, match="optimizer.state_dtype=bf16, which is lossy"):
        asked = tight.config
    assert jzero.plan(*model, asked, gpu="l4", gpu_gib=16, host_gib=1).config == asked


@pytest.mark.thorough
def test_a_quantised_base_is_found_where_nothing_else_fits():
    config = jzero.Config(precision={"dtype": "fp16"}, lora={"rank": 8})
    found = jzero.plan("llama2-13b", config=config, gpu="t4", host_gib=8, length=256, rows=1)
    assert found.best.lossy == ("precision.frozen",)
    nf4 = next(c for c in found.choices if c.settings["precision.frozen"] == "nf4")
    assert nf4.device_bytes["parameters"] == pytest.approx(0.56 * found.parameters, rel=0.03)


@pytest.mark.thorough
def test_compression_and_fp8_are_offered_where_they_pay():
    layer = jzero.Segment(lambda p, x, *_: x @ p["w"], repeat="w")  # too few for a pipeline
    first = jzero.Segment(lambda p, _, batch, key: batch)
    chain = jzero.Chain([first, layer, jzero.Segment(lambda p, x, *_: x.sum())])
    shapes = {"w": jax.ShapeDtypeStruct((1, 16384, 16384), np.float32)}
    batch = jax.ShapeDtypeStruct((2, 8192, 16384), jnp.bfloat16)

    def offered(**machine):
        found = jzero.plan(chain, shapes, batch, gpus=2, **machine)
        return {name for choice in found.lossy for name in choice.lossy}

    slow = offered(gpu="a100", hosts=2, network_gb_per_s=0.1)
    assert slow == {"compress.weights", "compress.gradients", "optimizer.name"}
    assert offered(gpu="h100") == {"precision.matmul"}
    assert not offered(gpu="a100")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"zero": {"stage": 3}, "compress": {"host_size": 4, "second_copy": True}},
        {
            "zero": {"stage": 3},
            "compress": {"weights": "int8", "gradients": "int4", "host_size": 4},
        },
        {"zero": {"stage": 1}, "optimizer": {"name": "onebit_adam"}},
    ],
    ids=["second copy", "ZeRO++", "1-bit"],
)
def test_compressed_traffic_and_state_are_those_of_the_engine(settings):
    config = jzero.Config(batch={"micro": 1, "accumulation": 2}, **settings)
    engine, batch = jzero.initialize(TINY, config=config), {"input_ids": np.zeros((16, 64), int)}
    phase = ["momentum"] * config.optimizer.is_one_bit
    sent = engine.traffic(engine.init(TINY.param_shapes()), batch, *phase)
    anatomy = Anatomy(TINY, TINY.param_shapes(), row(64), config)
    found = estimate.of(anatomy, machine.describe(gpus=8, hosts=2), config)
    assert sum(found.links.values()) == pytest.approx(sent.total, rel=0.1)
    state = sum(found.device[kind] for kind in ("parameters", "gradients", "optimizer"))
    assert state == pytest.approx(sum(engine.layout.bytes_per_device().values()), rel=0.01)


@pytest.mark.thorough
def test_written_config_trains(tmp_path, capsys):
    best, source = tmp_path / "best.json", GOLDEN / "models" / "tiny-gpt2" / "config.json"
    flags = ["--gpus=8", "--length=16", "--batch=8", "--json", f"--write={best}"]
    assert main(["plan", f"--model={source}", "--config.data.tokenizer=bytes", *flags]) == 0
    chosen = json.loads(capsys.readouterr().out)["choices"][0]["settings"]
    assert json.loads(best.read_text())["batch"]["micro"] == chosen["batch.micro"]
    (text := tmp_path / "text.txt").write_text("one two three " * 50)
    flags = [f"--config.data.path={text}", "--config.log.sample_tokens=0", f"--workdir={tmp_path}"]
    assert main(["train", f"--config={best}", *flags]) == 0


@pytest.mark.filterwarnings("default::jzero.JzeroWarning")
def test_a_deepspeed_file_keeps_its_batch_and_gives_no_length(tmp_path, capsys):
    given = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3}
    (path := tmp_path / "ds.json").write_text(json.dumps(given | {"gradient_clipping": 1}))
    flags = ["--model=gpt2-tiny", "--config.model.max_length=256", "--config.zero.stage=3"]
    assert main(["plan", f"--deepspeed={path}", "--gpus=2", *flags]) == 0
    shown = capsys.readouterr()
    assert "batches of 24 x 256 tokens" in shown.out and "chooses zero.stage itself" in shown.err


def test_suggested_flags_are_safe_in_a_shell():
    old = jzero.Config(pipeline={"stages": 2, "layers": (1, 3)})
    flags = flags_for(jzero.Config(), old)
    assert flags == ["--config.pipeline.stages=1", "'--config.pipeline.layers=()'"]


@pytest.mark.thorough
def test_largest_model_under_lora():
    config = jzero.Config(precision={"dtype": "fp16"}, lora={"rank": 8})
    model = jzero.largest_model(config, offload=False, gpu="t4", length=128)
    count = sum(leaf.size for leaf in jax.tree.leaves(model.param_shapes()))
    assert 0.8 < 2 * count / (0.92 * 15095 * 2**20) < 1
    assert jzero.plan(model, config=config, gpu="t4", length=128, rows=1).fits


def test_largest_model_fits_and_a_larger_one_does_not():
    given = {"gpu": "a100", "length": 512}
    model = jzero.largest_model(offload=False, **given)
    count = sum(leaf.size for leaf in jax.tree.leaves(model.param_shapes()))
    # One micro-batch leaves its gradient in 16 bits.
    assert 0.8 < 16 * count / (0.92 * 81050 * 2**20) < 1
    larger = dataclasses.replace(model, layers=round(1.2 * model.layers))
    assert jzero.plan(larger, rows=1, **given).config.offload.optimizer == "cpu"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "The model is missing"),
        (["--model=llama-7b"], "llama2-7b"),
        (["--model=gpt2-tiny", "--gpu=mi300"], "give gpu_gib"),
        (["--model=gpt2-tiny", "--gpus=0"], "gpus is 0"),
        (["--model=gpt2-tiny", "--gpus=8", "--hosts=3"], "do not split evenly"),
        (["--model=gpt2-tiny", "--gpus=7", "--batch=3"], "Use a multiple of 7"),
        (["--model=gpt2-tiny", "--host_gib=nan"], "host_gib is nan"),
        (["--model=gpt2-tiny", "--write=best.py"], "ends in .json"),
        (["--model=gpt2-tiny", "--largest"], "no effect with --largest"),
        (["--model=gpt2-tiny", "--gpu=a100", "--config.precision.matmul=fp8"], "no fp8 matmuls"),
        (["--model=gpt2-tiny", "--gups=8"], "--gpus"),
    ],
)
def test_bad_request(flags, message, capsys):
    assert main(["plan", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_a_run_that_cannot_fit_is_refused_with_flags_that_do(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(summary, "_limits", lambda _: (12 * 2**20, {"host": 2**30}))
    command = ["train", "--config=tiny", f"--workdir={tmp_path}", "--config.model.layers=24"]
    command += ["--config.zero.stage=0", "--config.steps=1", "--config.log.sample_tokens=0"]
    assert main(command) == 2
    message, _, flags = capsys.readouterr().err.partition("it fits with: ")
    assert "on each device, of 12.0 MiB" in message and not (tmp_path / "metrics.jsonl").exists()
    assert main([*command, *flags.split()]) == 0
