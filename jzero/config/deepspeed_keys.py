"""What each key of a DeepSpeed config means to jzero. Keys are dotted paths into the file."""

# DeepSpeed's key -> jzero's setting, where the value carries over as it is.
DIRECT = {
    "train_batch_size": "batch.size",
    "train_micro_batch_size_per_gpu": "batch.micro",
    "gradient_accumulation_steps": "batch.accumulation",
    "gradient_clipping": "clip_norm",
    "steps_per_print": "log.every",
    "zero_optimization.stage": "zero.stage",
    "communication_data_type": "precision.reduce_dtype",
    "data_types.grad_accum_dtype": "precision.grad_dtype",
}

# Keys whose "auto" only asks for a sensible default.
TUNABLE = {
    "zero_optimization.stage3_param_persistence_threshold": "zero.keep_whole_below",
    "zero_optimization.param_persistence_threshold": "zero.keep_whole_below",
    "pipeline.stages": "pipeline.stages",
    "pipeline.schedule": "pipeline.schedule",
    "data_types.keep_in_fp32_modules": "precision.keep_fp32",
}

# Sizes of the mesh, which are off at 1 or less.
MESH = {
    "tensor_parallel.autotp_size": "mesh.tensor",
    "tensor_parallel.tp_size": "mesh.tensor",
    "tensor_parallel.tp.tp_size": "mesh.tensor",
    "zero_optimization.mics_shard_size": "mesh.shard",
}

LOSS_SCALE = {
    "loss_scale": "fixed",
    "initial_scale_power": "initial_power",
    "loss_scale_window": "window",
    "hysteresis": "hysteresis",
    "consecutive_hysteresis": "consecutive_hysteresis",
    "min_loss_scale": "minimum",
}

_SGD = {"lr": "lr", "weight_decay": "weight_decay"}
_ADAM = {**_SGD, "betas": "betas", "eps": "eps"}

# Optimizer type -> its params' names in jzero.
OPTIMIZERS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "lamb": {**_ADAM, "min_coeff": "min_trust", "max_coeff": "max_trust"},
    "lion": {**_SGD, "betas": "betas"},
    "adagrad": {**_SGD, "eps": "eps"},
    "sgd": {**_SGD, "momentum": "momentum", "nesterov": "nesterov"},
    "muon": {**_ADAM, "momentum": "momentum", "adam_lr": "adam_lr", "muon_lr": "muon_lr"},
}

_WARMUP = {"warmup_num_steps": "warmup_steps", "warmup_type": "warmup_shape"}
_WARMUP_LR = {**_WARMUP, "warmup_min_lr": "min_lr", "warmup_max_lr": "peak"}

# Scheduler type -> (jzero's name, its params' names). "peak" becomes the optimizer's rate.
SCHEDULERS = {
    "warmuplr": ("warmup", _WARMUP_LR),
    "warmupdecaylr": ("warmup_decay", {**_WARMUP_LR, "total_num_steps": "total_steps"}),
    "warmupcosinelr": (
        "warmup_cosine",
        {
            **_WARMUP,
            "total_num_steps": "total_steps",
            "warmup_min_ratio": "first_ratio",
            "cos_min_ratio": "final_ratio",
        },
    ),
    "onecycle": (
        "one_cycle",
        {
            "cycle_min_lr": "min_lr",
            "cycle_max_lr": "peak",
            "cycle_first_step_size": "rise_steps",
            "cycle_second_step_size": "fall_steps",
            "cycle_first_stair_count": "rise_stairs",
            "cycle_second_stair_count": "fall_stairs",
            "decay_step_size": "interval",
            "decay_lr_rate": "lr_decay",
            "cycle_momentum": "cycle_beta1",
            "cycle_min_mom": "min_beta1",
            "cycle_max_mom": "max_beta1",
            "decay_mom_rate": "beta1_growth",
        },
    ),
    "lrrangetest": (
        "range_test",
        {
            "lr_range_test_min_lr": "peak",
            "lr_range_test_step_size": "interval",
            "lr_range_test_step_rate": "growth",
            "lr_range_test_staircase": "staircase",
        },
    ),
}


def _under(block: str, names: str) -> list[str]:
    return [f"{block}.{name}" if block else name for name in names.split()]


_STAGE3_TUNING = """prefetch_bucket_size max_reuse_distance max_live_parameters
    model_persistence_threshold module_granularity_threshold use_all_reduce_for_fetch_params
    allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save"""

# Keys and blocks that tune PyTorch or its reports and leave the result as it is.
NO_EFFECT = [
    *_under(
        "",
        """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients
        gradient_predivide_factor sparse_gradients disable_allgather allgather_size
        disable_python_gc graph_harvesting vocabulary_size compile wall_clock_breakdown
        memory_breakdown dump_state log_level timers tensorboard wandb csv_monitor comet
        comms_logger flops_profiler aio checkpoint activation_checkpointing
        pipeline.seed_layers pipeline.pipe_partitioned pipeline.grad_partitioned
        pipeline.use_reentrant tensor_parallel.enabled
        dataloader_drop_last seq_parallel_communication_data_type bf16.immediate_grad_update
        bf16.check_grad_overflow""",
    ),
    *_under(
        "zero_optimization",
        """overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
        allgather_bucket_size round_robin_gradients use_multi_rank_bucket_allreduce
        ignore_unused_parameters legacy_stage1 grad_hooks parameter_alignment sub_group_size
        memory_efficient_linear override_module_apply leaf_module log_trace_cache_warnings
        enable_sanity_checks compute_grad_norm cpu_offload_use_pin_memory elastic_checkpoint
        load_from_fp32_weights pipeline_loading_checkpoint offload_optimizer offload_param""",
    ),
    *_under("zero_optimization", _STAGE3_TUNING),
    *(f"zero_optimization.stage3_{name}" for name in _STAGE3_TUNING.split()),
    *_under("optimizer", "legacy_fusion params.torch_adam params.use_triton params.ns_method"),
    *_under("bf16", " ".join(LOSS_SCALE)),
]

# What jzero lacks: key -> the values that leave it off. Any other value is refused.
LACKING: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        _under(
            "zero_optimization",
            """offload_optimizer.super_offload zero_quantized_weights
            zero_quantized_nontrainable_weights zero_quantized_gradients""",
        )
        + _under(
            "",
            """fp16.auto_cast
            fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads
            bf16.bf16_optimizer_states optimizer.params.amsgrad optimizer.params.eps_inside_sqrt
            optimizer.params.dampening optimizer.params.max_grad_norm""",
        ),
        (False,),
    ),
    **dict.fromkeys(
        _under(
            "",
            "sequence_parallel_size zero_optimization.zero_hpz_partition_size",
        ),
        (0, 1, "auto"),
    ),
    "optimizer.params.bias_correction": (True,),
    "scheduler.params.last_batch_iteration": (-1,),
    "managed_gradient_accumulation": (True,),
    "gradient_allreduce_op": ("mean",),
}

# Blocks that jzero lacks. They pass only with "enabled": false.
LACKING_BLOCKS = _under(
    "",
    """amp torch_autocast sparse_attention progressive_layer_drop curriculum_learning
    data_efficiency compression_training quantize_training eigenvalue weight_quantization
    autotuning elasticity hybrid_engine nebula datastates expert_parallel
    zero_optimization.zenflow zero_optimization.reflow zero_optimization.zeropp_loco_param""",
)
