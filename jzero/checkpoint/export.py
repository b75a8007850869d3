"""A checkpoint as a Hugging Face model. It needs no engine and no mesh."""

from pathlib import Path

import numpy as np

from jzero.checkpoint.files import PARAMS, Stored
from jzero.errors import InputError, warn
from jzero.models import hf_formats, huggingface


def export(stored: Stored, folder: Path, adapter: bool = False) -> None:
    """LoRA weights are merged into the model, or with `adapter` written alone."""
    if stored.model is None:
        raise InputError(
            f"The checkpoint {stored.folder} is not of a built-in model, and only those have a "
            "Hugging Face format. Read its weights with jzero.restore and engine.params."
        )
    model, tokenizer = hf_formats.read_config(stored.model), stored.tokenizer_files()
    names = [name for name in stored.tensors if name.startswith(PARAMS)]
    if adapter:
        names = [name for name in names if model.lora and not model.is_frozen(name)]
    # A frozen weight has no master copy, and may be 16 bits wide.
    params = {k.removeprefix(PARAMS): np.asarray(x, np.float32) for k, x in stored.read(names)}
    if adapter:
        huggingface.save_adapter(folder, model, params, stored.config.get("model.pretrained"))
        if source := stored.config.get("checkpoint.weights_from"):
            warn(
                f"This run started from the weights of {source}, so the adapter fits only the "
                "frozen model in there. If that is not model.pretrained, export without --adapter."
            )
    else:
        huggingface.save_pretrained(folder, model, params)
    if tokenizer:
        huggingface.write_tokenizer(folder, model, tokenizer)
    else:
        warn(f"jzero.save keeps no tokenizer. Copy your model's tokenizer files to {folder}.")
