"""A two-layer GPT-2 that learns English spelling in under a minute on a laptop's CPU."""

import ml_collections


def get_config():
    return ml_collections.ConfigDict(
        {
            "steps": 300,
            "model": {"name": "gpt2-tiny"},
            "data": {"length": 64},
            "batch": {"size": 24},  # 1, 2, 3, 4, 6 and 8 devices divide it
            "zero": {"stage": 3},
            "optimizer": {"name": "adamw", "lr": 2e-3},
            "schedule": {"name": "warmup", "warmup_steps": 10},
            "clip_norm": 1.0,
            "log": {"eval_every": 50},
        }
    )
