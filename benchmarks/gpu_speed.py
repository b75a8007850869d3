"""Tokens/s and share of peak on this host's GPUs: jzero, hand-written JAX and PyTorch, in bf16.

    python benchmarks/gpu_speed.py --quick

That is GPT-2 124M, a 1B Llama, and a 3B one with offload. It needs one 80 GB card and 128 GiB of
host memory, and runs from a checkout with JAX, Flax, optax and PyTorch. For the larger models in
every mode, with PyTorch in an environment of its own:

    pip install ".[cuda12]"
    python -m venv peers && peers/bin/pip install torch==2.13.0 numpy
    python benchmarks/gpu_speed.py --peers peers [--models gpt2-124m] [--recompute]

It takes every GPU that CUDA_VISIBLE_DEVICES shows, and needs Linux and an Ampere card or later.
The contenders run one after another, each in processes of its own, from the same random weights
and on the same batches. One that does not fit is reported as such.

The TFLOP/s leave out recomputation, and count attention without its causal mask. Beside a figure
that halves attention, compare tokens/s. In the mode `offload`, jzero and PyTorch keep the weights,
gradients and moments on the host. In `moments`, hand-written JAX keeps Adam's moments there, and
jzero as many bytes.

It has not run on a GPU yet. This runs the same code on two CPU devices, at tiny sizes:

    python benchmarks/gpu_speed.py --quick --cpu --eager
"""

import argparse
import importlib.util
import itertools
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for a checkout that is not installed

import numpy as np
from contenders.task import Model, Task
from contenders.team import NoRoomError, Team, TeamError, largest_gap, peers_python, spread

from jzero.gpu.cards import CARDS
from jzero.planner.machine import GIB, describe

# Each has its layers, width, heads, hidden width, vocabulary and length, and the rows for a GPU.
MODELS = {
    "gpt2-124m": (Model(12, 768, 12, 3072, 50257, 1024), 16),
    "gpt2-1.5b": (Model(48, 1600, 25, 6400, 50257, 1024), 4),
    "llama-1b": (Model(16, 2048, 16, 5632, 32000, 2048, is_llama=True), 4),
    "llama-3b": (Model(24, 3072, 24, 8192, 32000, 2048, is_llama=True), 4),
    "llama2-7b": (Model(32, 4096, 32, 11008, 32000, 4096, is_llama=True), 2),
    "gpt2-tiny": (Model(2, 64, 4, 256, 257, 32), 2),
    "llama-tiny": (Model(2, 64, 4, 176, 256, 32, is_llama=True), 2),
}
SIDES, MODES = ("jzero", "jax", "torch"), ("zero0", "zero3", "moments", "offload")
LACKING = {("jax", "offload"), ("torch", "moments")}
USUAL, TINY = ("gpt2-124m", "gpt2-1.5b", "llama2-7b"), ("gpt2-tiny", "llama-tiny")
QUICK = {"gpt2-124m": ["zero0"], "llama-1b": ["zero0"], "llama-3b": ["moments", "offload"]}
QUICK_ON_CPU = {"gpt2-tiny": ["zero0"], "llama-tiny": ["moments", "offload"]}
PACKED = ("llama-1b", "gpt2-tiny")
WARM_UP, TOLERANCE = 3, 0.01  # the frameworks round to bf16 in different places


def find_gpus():
    """Their name and number. Another process asks, since JAX would keep their memory."""
    ask = "import jax; gpus = jax.devices('gpu'); print(len(gpus), gpus[0].device_kind)"
    answer = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise SystemExit(
            f'JAX finds no GPU. Install ".[cuda12]" or ".[cuda13]", or pass --cpu.\n{cause}'
        )
    count, _, name = answer.stdout.strip().rpartition("\n")[2].partition(" ")
    return name, int(count)


def peak_of(name):
    """The maker's dense 16-bit operations a second, if jzero knows the card."""
    known = (key for key, card in CARDS.items() if card.name == name)
    return next((describe(key).flops for key in known), None)


def measure(task, args, python, peak):
    """Prints a row. Returns the team and its tokens/s, unless it did not fit."""
    steps = args.steps or (1 if args.quick and task.uses_host else 5)
    try:
        with Team(task, python) as team:
            team.run(WARM_UP)
            seconds = np.array([team.run(steps) for _ in range(args.rounds)])
    except NoRoomError as error:
        print(f"{task.name:36}{error.summary}", flush=True)
        return None
    speeds = steps * task.tokens / task.devices / seconds
    flops = np.median(speeds) * task.model.flops_per_token
    share = f"{flops / peak:.1%}" if peak else "-"
    held = max(facts.get("gpu_bytes", 0) for facts in team.facts)
    memory = f"{held / GIB:.1f}" if held else "-"
    print(
        f"{task.name:36}{spread(speeds, ',.0f'):28}{flops / 1e12:<9.1f}{share:9}{memory:6}"
        f"{team.losses[-1]:.3f}",
        flush=True,
    )
    return team, np.median(speeds)


def compare(tasks, args, python, peak):
    """Prints a model's table. Returns what went wrong."""
    print(f"{'':36}{'tokens/s for each device':28}TFLOP/s  of peak  GiB   last loss")
    speeds, faults = {}, []
    for task in tasks:
        try:
            speeds.update(filter(None, [measure(task, args, python, peak)]))
        except TeamError as error:
            print(f"{task.name:36}fails; see below", flush=True)
            faults.append(str(error))
    teams = list(speeds)
    for ours, peer in itertools.permutations(teams, 2):
        if ours.task.side == "jzero" != peer.task.side and ours.task.mode == peer.task.mode:
            ratio = speeds[ours] / speeds[peer]
            verdict = ", so it is SLOWER" * bool(ratio < 1)
            print(f"{ours.task.name} runs at {ratio:.2f} x {peer.task.name}{verdict}.")
    if args.quick:  # these rows are sized to fit
        missing = set(tasks) - {team.task for team in teams}
        faults += [f"{task.name} gave no figure." for task in missing if task.side == "jzero"]
    if len(teams) > 1:
        name, gap = largest_gap(teams, WARM_UP)  # later, the rounding has grown
        print(", ".join(dict.fromkeys(team.facts[0]["version"] for team in teams)), end=". ")
        print(f"The losses of the warm-up agree to {gap:.0e} of their size.")
        if not gap <= TOLERANCE:
            faults.append(f"A loss of {name} is {gap:.1%} off that of {teams[0].task.name}.")
    return faults


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="three models, in about ten minutes")
    add("--peers", metavar="VENV", help="the environment with PyTorch; default: this one")
    add("--models", nargs="+", choices=MODELS, help="default: gpt2-124m, gpt2-1.5b and llama2-7b")
    add("--sides", nargs="+", choices=SIDES, default=SIDES)
    add("--modes", nargs="+", choices=MODES, help="replicated, sharded, partly or all offloaded")
    add("--rows", type=int, help="for each device; default: 2 to 16, by the model")
    add("--recompute", action="store_true", help="keep only each block's input")
    add("--eager", action="store_true", help="leave out torch.compile")
    add("--steps", type=int, help="queued in a round; default: 5, or 1 for --quick offload")
    add("--rounds", type=int, default=3)
    add("--tflops", type=float, help="the dense bf16 peak of a card that jzero does not know")
    add("--cpu", action="store_true", help="check this script without a GPU")
    args = parser.parse_args()
    if any(n is not None and n <= 0 for n in (args.rows, args.steps, args.rounds, args.tflops)):
        parser.error("--rows, --steps, --rounds and --tflops must be above 0.")
    if args.quick and (args.models or args.modes):
        parser.error("--quick has its own models and modes. Leave out --models and --modes.")
    own = sys.executable if importlib.util.find_spec("torch") else None
    python = peers_python(args.peers) if args.peers else own
    if "torch" in args.sides and not python:
        parser.error("Name PyTorch's environment with --peers, or pass --sides jzero jax.")
    return args, python


def main():
    args, python = parse()
    card, devices = ("CPU", 2) if args.cpu else find_gpus()
    peak = args.tflops * 1e12 if args.tflops else peak_of(card)
    about = f"a peak of {peak / 1e12:g} TFLOP/s" if peak else "no known peak (see --tflops)"
    print(f"{devices} x {card}, with {about}. Medians of {args.rounds} rounds, with quartiles.")
    options = {"recompute": args.recompute, "torch_compile": not args.eager, "on_gpu": not args.cpu}
    faults = []
    chosen = dict.fromkeys(args.models or (TINY if args.cpu else USUAL), args.modes or MODES)
    if args.quick:
        chosen = QUICK_ON_CPU if args.cpu else QUICK
    for name, modes in chosen.items():
        model, rows = MODELS[name]
        rows = devices * (args.rows or rows)
        print(f"\n{name}: {model.parameters:,} parameters, {rows} rows of {model.length} tokens")
        tasks = [
            Task(side, mode, model, rows, devices, bf16=True, **options)
            for mode in modes
            for side in args.sides
            if (side, mode) not in LACKING
        ]
        if args.quick and "jzero" in args.sides and name in PACKED:
            # One document to a row has the same losses and arithmetic, in the kernel for packing.
            tasks.append(
                Task("jzero", modes[0], model, rows, devices, bf16=True, documents=1, **options)
            )
        faults += compare(tasks, args, python, peak)
    if faults:
        raise SystemExit("\n".join(["", *faults]))


if __name__ == "__main__":
    main()
