"""Fine-tunes SmolLM2 on chats, with the loss on the answers. Add --config.data.path=chats.jsonl."""

import ml_collections


def get_config():
    return ml_collections.ConfigDict(
        {
            "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct"},
            "data": {"length": 1024, "epochs": 2},
            "batch": {"size": 16, "micro": 2},
            "zero": {"stage": 3},
            "precision": {"dtype": "bf16"},
            "optimizer": {"lr": 1e-4},
            "schedule": {"name": "warmup_cosine", "warmup_steps": 20, "warmup_shape": "linear"},
            "clip_norm": 1.0,
        }
    )
