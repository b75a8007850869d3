"""What every contender computes: the model's sizes, its first weights, the batches and AdamW."""

import dataclasses
import math
import zlib

import numpy as np

LR, WEIGHT_DECAY, NORM_EPS, ROPE_THETA = 3e-4, 0.1, 1e-5, 10000.0
PIPELINE_MICRO = 2  # rows
_MOST_DRAWS = 2**21 + 17  # a larger tensor repeats them, or billions would take minutes


@dataclasses.dataclass(frozen=True)
class Model:
    """A GPT-2 with a tied head, or a Llama 2. A Llama with experts is a Mixtral."""

    layers: int
    width: int
    heads: int
    hidden: int
    vocab: int
    length: int
    is_llama: bool = False
    experts: int = 0  # each of the size `hidden`
    top_k: int = 0

    def shapes(self, in_block):
        """By path, of one block or of the rest. A kernel is [inputs, outputs]."""
        width, hidden = self.width, self.hidden
        if in_block and self.is_llama:
            kernels = {f"attn/{name}": (width, width) for name in ("q", "k", "v", "out")}
            kernels |= {"mlp/gate": (width, hidden)}
        else:  # the columns of qkv go head by head
            kernels = {"attn/qkv": (width, 3 * width), "attn/out": (width, width)}
        kernels |= {"mlp/up": (width, hidden), "mlp/down": (hidden, width)}
        if in_block and self.experts:
            for name in "gate", "up", "down":
                kernels[f"mlp/experts/{name}"] = (self.experts, *kernels.pop(f"mlp/{name}"))
            kernels["mlp/router"] = (width, self.experts)
        if in_block:
            shapes = {f"{name}/kernel": shape for name, shape in kernels.items()}
            shapes |= {"attn_norm/scale": (width,), "mlp_norm/scale": (width,)}
        else:
            shapes = {"final_norm/scale": (width,)}
        if not self.is_llama:
            shapes |= {f"{path.rpartition('/')[0]}/bias": s[-1:] for path, s in shapes.items()}
        if not in_block:
            shapes["embed/tokens"] = (self.vocab, width)
            if self.is_llama:
                shapes["lm_head"] = (self.vocab, width)
            else:
                shapes["embed/positions"] = (self.length, width)
        return shapes

    def weights(self, layer=None):
        """A nested dict of one block's first weights, or of those outside the blocks."""
        tree = {}
        for path, shape in self.shapes(layer is not None).items():
            *parents, name = path.split("/")
            random = np.random.default_rng(zlib.crc32(f"{layer}/{path}".encode()))
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            drawn = random.standard_normal(min(math.prod(shape), _MOST_DRAWS), np.float32)
            node[name] = np.resize(0.02 * drawn + (name == "scale"), shape)
        return tree

    @property
    def parameters(self):
        block, rest = (sum(map(math.prod, self.shapes(flag).values())) for flag in (True, False))
        return self.layers * block + rest

    @property
    def flops_per_token(self):
        """Of both passes: 6 for each weight in a matmul, and attention's without the mask."""
        shapes, uses = self.shapes(in_block=True).values(), {1: 0, 2: 1, 3: self.top_k}
        kernels = sum(uses[len(shape)] * math.prod(shape[-2:]) for shape in shapes)
        block = 6 * kernels + 12 * self.width * self.length
        return self.layers * block + 6 * self.vocab * self.width


@dataclasses.dataclass(frozen=True)
class Task:
    side: str  # jzero, jax, torch, deepspeed or matmul
    mode: str  # zero0 to zero3, moments, offload, pipeline or processes
    model: Model
    rows: int
    devices: int
    on_gpu: bool = False
    bf16: bool = False
    recompute: bool = False
    torch_compile: bool = False
    documents: int = 0  # in each row, if it is packed. Only jzero takes that.
    splits_experts: bool = False  # over all devices. Only jzero takes that.
    experts_form: str = ""  # transformers' `experts_implementation`
    keeps_memory: bool = False  # a peer gets the allocator settings that jzero gives itself

    @property
    def uses_torch(self):
        return self.side in ("torch", "deepspeed")

    @property
    def uses_host(self):
        return self.mode in ("moments", "offload")

    @property
    def processes(self):
        return self.devices if self.uses_torch or self.mode == "processes" else 1

    @property
    def stage(self):
        """Offload and several processes are at stage 3."""
        return {"zero0": 0, "zero1": 1, "zero2": 2, "pipeline": 0}.get(self.mode, 3)

    @property
    def tokens(self):
        return self.rows * self.model.length

    @property
    def name(self):
        if self.side == "matmul":
            return "matmul limit"
        if self.side == "jax":
            name = "hand-written JAX, sharded" if self.stage else "hand-written JAX"
        elif self.side == "torch":
            name = "PyTorch FSDP2" if self.stage else "PyTorch DDP"
        else:
            layout = "pipeline" if self.mode == "pipeline" else f"ZeRO-{self.stage}"
            name = f"{'DeepSpeed' if self.side == 'deepspeed' else 'jzero'} {layout}"
        endings = {"moments": "moments", "offload": "offload"}
        endings["processes"] = f"{self.devices} processes"
        notes = "packed" * bool(self.documents), "experts split" * self.splits_experts
        notes += ("tuned" * self.keeps_memory,)
        return ", ".join(filter(None, [name, endings.get(self.mode), *notes, self.experts_form]))

    def batches(self):
        """Token n has the odds 1 / n. So the loss falls fast, and a wrong update shows in it."""
        random = np.random.default_rng(0)
        while True:
            exponents = random.random((self.rows, self.model.length))
            yield (self.model.vocab**exponents).astype(np.int32) - 1
