"""A checkpoint as a Hugging Face model. It needs no engine and no mesh."""

from pathlib import Path

import numpy as np

from jzero.checkpoint.files import PARAMS, Stored
from jzero.errors import InputError, warn
from jzero.models import hf_formats, huggingface


def export(stored: Stored, folder: Path) -> None:
    if stored.model is None:
        raise InputError(
            f"The checkpoint {stored.folder} is not of a built-in model, and only GPT2 and Llama "
            "have a Hugging Face format. Read its weights with jzero.restore and engine.params."
        )
    model, tokenizer = hf_formats.read_config(stored.model), stored.tokenizer()
    tensors = stored.read(name for name in stored.tensors if name.startswith(PARAMS))
    # A frozen weight has no master copy, and may be 16 bits wide.
    params = {name.removeprefix(PARAMS): np.asarray(x, np.float32) for name, x in tensors}
    huggingface.save_pretrained(folder, model, params)
    if tokenizer is None:
        warn(f"jzero.save keeps no tokenizer. Copy your model's tokenizer files to {folder}.")
    else:
        huggingface.write_tokenizer(folder, model, tokenizer)
