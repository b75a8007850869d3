"""How each architecture's config and tensors are spelt by Hugging Face."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jzero.errors import InputError
from jzero.models.decoder import Decoder
from jzero.models.gpt2 import GPT2
from jzero.models.llama import Llama, RopeScaling

Json = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Format:
    model: type[Decoder]
    architecture: str
    prefix: str  # of every tensor but the head; a file saved from the bare model lacks it
    fields: Mapping[str, tuple[str, Any]]  # our field -> its key and default there
    fixed: Mapping[str, tuple[Any, ...]]  # options that we have only these values of
    names: Mapping[str, str]  # our module -> its name there, with {} for the layer
    # (model, our path, tensor, whether it is on its way in) -> the tensor for the other side
    rearrange: Callable[[Any, str, np.ndarray, bool], np.ndarray]
    read_more: Callable[[Json], dict[str, Any]] = lambda config: {}
    write_more: Callable[[Any], dict[str, Any]] = lambda model: {}

    def tensor_name(self, path: str) -> str:
        if path == "lm_head":
            return "lm_head.weight"
        module, _, leaf = (path, "", "") if path in self.names else path.rpartition("/")
        return f"{self.prefix}{self.names[module]}.{'bias' if leaf == 'bias' else 'weight'}"


def _gpt2_columns(model: GPT2, path: str, tensor: np.ndarray, loading: bool) -> np.ndarray:
    """There the columns are all queries, all keys, all values. Here they go head by head."""
    if "/qkv/" not in path:
        return tensor
    groups = (3, model.heads) if loading else (model.heads, 3)
    return tensor.reshape(*tensor.shape[:-1], *groups, -1).swapaxes(-2, -3).reshape(tensor.shape)


_ROPE_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _read_rope(config: Json) -> dict[str, Any]:
    rope: Any = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise InputError(f"jzero has the rope types default and llama3, but not {kind!r}.")
    return {
        "rope_theta": float(rope.get("rope_theta", config.get("rope_theta", 10000.0))),
        "rope_scaling": RopeScaling(*(rope[k] for k in _ROPE_KEYS)) if kind == "llama3" else None,
    }


def _write_rope(model: Llama) -> dict[str, Any]:
    # The spelling from before transformers 5, which every release reads.
    scaling = None
    if model.rope_scaling:
        values = dataclasses.astuple(model.rope_scaling)
        scaling = {"rope_type": "llama3", **dict(zip(_ROPE_KEYS, values, strict=True))}
    return {"rope_theta": model.rope_theta, "rope_scaling": scaling}


FORMATS = {
    "gpt2": Format(
        model=GPT2,
        architecture="GPT2LMHeadModel",
        prefix="transformer.",
        fields={
            "vocab_size": ("vocab_size", 50257),
            "max_length": ("n_positions", 1024),
            "width": ("n_embd", 768),
            "layers": ("n_layer", 12),
            "heads": ("n_head", 12),
            "hidden": ("n_inner", None),
            "tied": ("tie_word_embeddings", True),
            "norm_eps": ("layer_norm_epsilon", 1e-5),
            "embed_dropout": ("embd_pdrop", 0.1),
            "attention_dropout": ("attn_pdrop", 0.1),
            "residual_dropout": ("resid_pdrop", 0.1),
        },
        fixed={
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        names={
            "embed/tokens": "wte",
            "embed/positions": "wpe",
            "blocks/attn_norm": "h.{}.ln_1",
            "blocks/attn/qkv": "h.{}.attn.c_attn",
            "blocks/attn/out": "h.{}.attn.c_proj",
            "blocks/mlp_norm": "h.{}.ln_2",
            "blocks/mlp/up": "h.{}.mlp.c_fc",
            "blocks/mlp/down": "h.{}.mlp.c_proj",
            "final_norm": "ln_f",
        },
        rearrange=_gpt2_columns,
    ),
    "llama": Format(
        model=Llama,
        architecture="LlamaForCausalLM",
        prefix="model.",
        fields={
            "vocab_size": ("vocab_size", 32000),
            "max_length": ("max_position_embeddings", 2048),
            "width": ("hidden_size", 4096),
            "layers": ("num_hidden_layers", 32),
            "heads": ("num_attention_heads", 32),
            "kv_heads": ("num_key_value_heads", None),
            "head_size": ("head_dim", None),
            "hidden": ("intermediate_size", 11008),
            "tied": ("tie_word_embeddings", False),
            "norm_eps": ("rms_norm_eps", 1e-6),
            "attention_dropout": ("attention_dropout", 0.0),
        },
        fixed={"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,)},
        names={
            "embed/tokens": "embed_tokens",
            "blocks/attn_norm": "layers.{}.input_layernorm",
            "blocks/attn/q": "layers.{}.self_attn.q_proj",
            "blocks/attn/k": "layers.{}.self_attn.k_proj",
            "blocks/attn/v": "layers.{}.self_attn.v_proj",
            "blocks/attn/out": "layers.{}.self_attn.o_proj",
            "blocks/mlp_norm": "layers.{}.post_attention_layernorm",
            "blocks/mlp/gate": "layers.{}.mlp.gate_proj",
            "blocks/mlp/up": "layers.{}.mlp.up_proj",
            "blocks/mlp/down": "layers.{}.mlp.down_proj",
            "final_norm": "norm",
        },
        rearrange=lambda model, path, tensor, loading: (
            tensor.T if path.endswith("kernel") else tensor
        ),
        read_more=_read_rope,
        write_more=_write_rope,
    ),
}


def format_of(model: Decoder) -> tuple[str, Format]:
    for model_type, form in FORMATS.items():
        if isinstance(model, form.model):
            return model_type, form
    raise InputError(f"Only GPT2 and Llama have a Hugging Face format, not {type(model).__name__}.")


def read_config(config: Json) -> Decoder:
    model_type = config.get("model_type")
    if model_type not in FORMATS:
        raise InputError(
            f"The model_type is {model_type!r}, but jzero has only {' and '.join(FORMATS)} built "
            "in. Train other architectures as a loss function or a Chain."
        )
    form = FORMATS[model_type]
    for key, supported in form.fixed.items():
        if config.get(key, supported[0]) not in supported:
            raise InputError(
                f"The config has {key}={config[key]!r}, but jzero's {model_type} has only "
                f"{supported[0]!r}. Train this model as a loss function or a Chain."
            )
    fields = {name: config.get(key, default) for name, (key, default) in form.fields.items()}
    extras = {key: value for key, value in config.items() if key.endswith("_token_id")}
    return form.model(**fields, **form.read_more(config), hf_extras=extras)


def write_config(model: Decoder) -> dict[str, Any]:
    model_type, form = format_of(model)
    fields = {key: getattr(model, name) for name, (key, _) in form.fields.items()}
    return {
        "model_type": model_type,
        "architectures": [form.architecture],
        "bos_token_id": None,
        "eos_token_id": None,
        **model.hf_extras,
        **{key: values[0] for key, values in form.fixed.items()},
        **{key: value for key, value in fields.items() if value is not None},
        **form.write_more(model),
    }
