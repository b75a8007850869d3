"""GPT-2 and Llama from PyTorch's fused operations, under DDP at stage 0 and FSDP2 above."""

import os

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from contenders.task import LR, NORM_EPS, ROPE_THETA, WEIGHT_DECAY

VERSION = f"PyTorch {torch.__version__}"


def parameter(array):
    return nn.Parameter(torch.from_numpy(array).contiguous())


def linear(p):
    layer = nn.Linear(*p["kernel"].shape, bias=False, device="meta")
    layer.weight = parameter(p["kernel"].T)
    layer.bias = parameter(p["bias"]) if "bias" in p else None
    return layer


def norm(p):
    layer = (nn.LayerNorm if "bias" in p else nn.RMSNorm)(len(p["scale"]), NORM_EPS)
    layer.weight = parameter(p["scale"])
    if "bias" in p:
        layer.bias = parameter(p["bias"])
    return layer


def rotate(x):
    _, length, _, size = x.shape
    rates = ROPE_THETA ** -(torch.arange(0, size, 2, device=x.device) / size)
    angles = torch.arange(length, device=x.device)[:, None, None] * rates
    (a, b), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, task, layer):
        super().__init__()
        p, self.model, self.recompute = task.model.weights(layer), task.model, task.recompute
        self.attn_norm, self.mlp_norm = norm(p["attn_norm"]), norm(p["mlp_norm"])
        for name, weights in (p["attn"] | p["mlp"]).items():
            self.add_module(name, linear(weights))

    def forward(self, x):
        return checkpoint(self.once, x, use_reentrant=False) if self.recompute else self.once(x)

    def once(self, x):
        y, by_head = self.attn_norm(x), (*x.shape[:2], self.model.heads)
        if self.model.is_llama:
            q, k, v = (layer(y).view(*by_head, -1) for layer in (self.q, self.k, self.v))
            qkv = rotate(q), rotate(k), v
        else:
            qkv = self.qkv(y).view(*by_head, 3, -1).unbind(3)
        mixed = F.scaled_dot_product_attention(*(z.transpose(1, 2) for z in qkv), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        if self.model.is_llama:
            return x + self.down(F.silu(self.gate(y)) * self.up(y))
        return x + self.down(F.gelu(self.up(y), approximate="tanh"))


class Embedding(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.weight = parameter(p["tokens"])
        self.positions = parameter(p["positions"]) if "positions" in p else None

    def forward(self, ids):
        x = F.embedding(ids, self.weight)
        return x if self.positions is None else x + self.positions


def cross_entropy(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


class Decoder(nn.Module):
    """`prepare` gets each block as it is made, so that no process holds a whole large model."""

    def __init__(self, task, prepare=lambda block: block):
        super().__init__()
        p = task.model.weights()
        self.embed, self.final_norm = Embedding(p["embed"]), norm(p["final_norm"])
        self.blocks = nn.Sequential(*(prepare(Block(task, i)) for i in range(task.model.layers)))
        self.head = nn.Linear(task.model.width, task.model.vocab, bias=False, device="meta")
        self.head.weight = parameter(p["lm_head"]) if "lm_head" in p else self.embed.weight
        self.loss = torch.compile(cross_entropy) if task.torch_compile else cross_entropy

    def forward(self, ids):
        return self.loss(self.head(self.final_norm(self.blocks(self.embed(ids))[:, :-1])), ids)


def join(task):
    """Returns this process's rank and device."""
    rank = int(os.environ["RANK"])
    if task.on_gpu:
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if task.on_gpu else "gloo",
        init_method=f"file://{os.environ['MEETING_FILE']}",
        rank=rank,
        world_size=task.devices,
    )
    return rank, torch.device("cuda", rank) if task.on_gpu else torch.device("cpu")


def spread(task, device):
    def compiled(block):
        if task.torch_compile:
            block.compile()
        return block

    if task.stage == 0:
        model = Decoder(task, compiled).to(device)
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    options = {"mesh": init_device_mesh(device.type, (task.devices,))}
    if task.bf16:
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    if task.mode == "offload":
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=task.on_gpu)
    model = Decoder(task, lambda block: fsdp.fully_shard(compiled(block), **options))
    return fsdp.fully_shard(model, **options)


def train(task, facts):
    rank, device = join(task)
    model = spread(task, device)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=WEIGHT_DECAY, fused=True)
    for ids in task.batches():
        own = torch.from_numpy(ids).long().chunk(task.devices)[rank].to(device, non_blocking=True)
        with torch.autocast(device.type, torch.bfloat16, enabled=task.bf16 and task.stage == 0):
            loss = model(own)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def wait_for_gpu():
    """Returns the most bytes that this process's GPU has held."""
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated()
