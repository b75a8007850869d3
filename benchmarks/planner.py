"""The planner's memory against the GPU compiler's, for the layouts in planner.json.

python benchmarks/planner.py [--compile]

It draws docs/planner.svg. With --compile, which needs the gpu-compiler extra and some minutes, it
first records the compiler's figures anew. The tests hold the planner to the recorded ones.
"""

import argparse
import json
from pathlib import Path

import jax
import matplotlib.figure
import numpy as np

import jzero
from jzero.planner import estimate, machine
from jzero.planner.anatomy import Anatomy

RECORD = Path(__file__).with_suffix(".json")
PLOT = RECORD.parent.parent / "docs" / "planner.svg"
GIB = 2**30


def draw(compiled, estimated):
    figure = matplotlib.figure.Figure((5, 4.4), layout="constrained")
    axes, ends = figure.subplots(), np.array([2, 100])
    axes.fill_between(ends, 0.9 * ends, 1.1 * ends, color="#ddd", label="within 10%")
    axes.loglog(compiled, estimated, "o", markersize=4, color="#0072b2", label="a layout")
    ticks = [2, 5, 10, 20, 40, 80]
    axes.minorticks_off()
    axes.set(xlabel="GiB by the H100 compiler", ylabel="GiB by the planner", xlim=ends, ylim=ends)
    axes.set_xticks(ticks, ticks)
    axes.set_yticks(ticks, ticks)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(PLOT, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    compiles = parser.parse_args().compile
    jax.config.update("jax_platforms", "cpu")
    record, pairs = json.loads(RECORD.read_text()), []
    for case in record["layouts"]:
        model, config = jzero.models.named(case["model"]), jzero.Config(**case["config"])
        data_devices = case["gpus"] // config.pipeline.stages // config.mesh.tensor
        rows = config.batch.micro * config.batch.accumulation * data_devices
        batch = {"input_ids": jax.ShapeDtypeStruct((rows, case["length"]), np.int32)}
        if compiles:
            step = jzero.gpu.compile_step(model, model.init, batch, "h100", case["gpus"], config)
            case |= {"device_bytes": step.device_bytes, "host_bytes": step.host_bytes}
        anatomy = Anatomy(model, model.param_shapes(), batch, config)
        found = estimate.of(anatomy, machine.describe(gpus=case["gpus"]), config).device_total
        pairs.append((case["device_bytes"] / GIB, found / GIB))
        ratio = found / case["device_bytes"]
        print(f"{case['model']:14}{case['gpus']:3} GPUs{pairs[-1][0]:6.1f} GiB  x{ratio:.3f}")
    if compiles:
        lines = ",\n".join(map(json.dumps, record["layouts"]))
        RECORD.write_text(f'{{"jax": "{jax.__version__}", "layouts": [\n{lines}\n]}}\n')
    draw(*zip(*pairs, strict=True))


if __name__ == "__main__":
    main()
