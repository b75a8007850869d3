"""What DeepSpeed's keys for 1-bit optimizers and ZeRO++ mean to jzero."""

_SHARED = {name: name for name in ("lr", "weight_decay", "betas", "eps", "bias_correction")}

# Optimizer type, in lower case -> (jzero's name, its params' names in jzero).
OPTIMIZERS = {
    "onebitadam": ("onebit_adam", {**_SHARED, "freeze_step": "freeze_step"}),
    "onebitlamb": (
        "onebit_lamb",
        {
            **_SHARED,
            "freeze_step": "freeze_step",
            "min_coeff": "min_trust",
            "max_coeff": "max_trust",
            "coeff_beta": "trust_beta",
            "factor_min": "min_factor",
            "factor_max": "max_factor",
            "factor_threshold": "factor_change",
        },
    ),
    "zerooneadam": (
        "zero_one_adam",
        {
            **_SHARED,
            "var_freeze_step": "freeze_step",
            "var_update_scaler": "variance_doubling",
            "local_step_scaler": "sync_doubling",
            "local_step_clipper": "max_sync_interval",
        },
    ),
}

# A switch -> the setting that it changes, and its value when the switch is on.
SWITCHES = {
    "zero_optimization.zero_quantized_weights": ("compress.weights", "int8"),
    "zero_optimization.zero_quantized_nontrainable_weights": ("compress.frozen_weights", "int8"),
    "zero_optimization.zero_quantized_gradients": ("compress.gradients", "int4"),
}

# Above 1, this key sets `compress.host_size` and switches `compress.second_copy` on.
HOST_SIZE = "zero_optimization.zero_hpz_partition_size"

NO_EFFECT = ["optimizer.params.cuda_aware", "optimizer.params.comm_backend_name"]
