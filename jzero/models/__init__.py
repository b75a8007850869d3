"""GPT-2 and Llama as chains, and their weights in Hugging Face's format."""

from jzero.models.generation import generate
from jzero.models.gpt2 import GPT2
from jzero.models.huggingface import from_pretrained, save_pretrained
from jzero.models.llama import Llama, RopeScaling
from jzero.models.sizes import named

__all__ = [
    "GPT2",
    "Llama",
    "RopeScaling",
    "from_pretrained",
    "generate",
    "named",
    "save_pretrained",
]
