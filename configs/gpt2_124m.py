"""GPT-2 124M from scratch, on 10 billion tokens. Add --config.data.path=YOUR_TEXT."""

import ml_collections


def get_config():
    return ml_collections.ConfigDict(
        {
            "steps": 19_000,
            "model": {"name": "gpt2-124m"},
            "data": {"tokenizer": "openai-community/gpt2", "length": 1024, "held_out": 0.001},
            "batch": {"size": 512, "micro": 8},
            "zero": {"stage": 1},
            "precision": {"dtype": "bf16"},
            "optimizer": {
                "lr": 6e-4,
                "betas": (0.9, 0.95),
                "weight_decay": 0.1,
                "decay_matrices_only": True,
            },
            "schedule": {
                "name": "warmup_cosine",
                "warmup_steps": 700,
                "warmup_shape": "linear",
                "final_ratio": 0.1,
            },
            "clip_norm": 1.0,
            "log": {"eval_every": 500},
        }
    )
