"""Reads a DeepSpeed config's clipping, precision, optimizer and schedule."""

from collections.abc import Mapping
from typing import Any

from jzero.config import deepspeed_keys as keys
from jzero.config.deepspeed_file import is_auto
from jzero.config.deepspeed_reader import FIELDS, Reader
from jzero.config.optimization import Optimizer
from jzero.config.section import NoEffectError
from jzero.errors import suggest


def read_clipping(reader: Reader) -> None:
    key, old = "gradient_clipping", "optimizer.params.max_grad_norm"
    if key not in reader.file.unread and "clip_norm" not in reader.given:
        reader.file.notes.append(
            f"DeepSpeed's default has changed: without {key}, it now clips to 1.0, and so does "
            f"jzero. For no clipping, as in older releases, set {key} to 0."
        )
        reader.settings["clip_norm"] = 1.0
    is_written = key in reader.file.unread
    if is_written and reader.file.unread[key] is None:
        reader.settings["clip_norm"] = 0.0
    reader.carry("clip_norm", key)
    if norm := reader.file.take_as(old, float):
        if is_written and norm == reader.settings.get("clip_norm"):
            reader.file.idle.append(old)
        else:
            reader.file.problems.append(f"Remove {old}, and set {key} to {norm:g} instead.")


def read_precision(reader: Reader) -> None:
    file, enabled = reader.file, []
    for dtype in ("fp16", "bf16"):
        key = f"{dtype}.enabled"
        if is_auto(file.unread.get(key)):
            reader.unfilled.append(key)
        if switch := file.take_as(key, bool):
            enabled.append(dtype)
        elif switch is not None and reader.settings.get("precision.dtype") == dtype:
            reader.settings["precision.dtype"] = "fp32"
    if len(enabled) > 1:
        file.problems.append("fp16.enabled and bf16.enabled are both true. Switch one off.")
    if enabled:
        reader.settings["precision.dtype"] = enabled[0]
    cast = file.take("torch_autocast.dtype", "fp16")
    if is_cast := file.take_as("torch_autocast.enabled", bool):
        reader.put("precision.dtype", "torch_autocast.dtype", cast)
    if enabled or is_cast or reader.defaults or "precision.dtype" in reader.given:
        reader.unfilled = [key for key in reader.unfilled if not key.endswith("16.enabled")]
    dtype = reader.final("precision.dtype")
    stored = str(file.take(key := "data_types.param_dtype", "auto")).lower()
    if keys.DTYPES.get(stored.removeprefix("torch."), stored) not in ("auto", dtype):
        reader.lacking.append(f"{key}={stored!r} with {dtype} arithmetic")
    if file.take_as("fp32_allreduce", bool):
        reader.settings["precision.reduce_dtype"] = "fp32"
    _read_loss_scale(reader, dtype == "fp16")


def _read_loss_scale(reader: Reader, is_on: bool) -> None:
    file, key = reader.file, "fp16.min_loss_scale"
    least = FIELDS["loss_scale.minimum"].metadata["least"]
    if is_on and (lowest := file.take_as(key, float)) is not None:
        file.unread[key] = least if 0 <= lowest < least else lowest
    for key, name in keys.LOSS_SCALE.items():
        if is_on:
            reader.tune(f"loss_scale.{name}", f"fp16.{key}")
        else:
            file.take(f"fp16.{key}")
    if file.take_as("fp16.auto_cast", bool) and is_on:
        file.notes.append(
            "fp16.auto_cast has no effect: jzero does not cast the batch. Tokens need no cast; "
            "cast float inputs in your loss function."
        )


def _kind_of(reader: Reader, block: str, known: Mapping[str, Any]) -> str | None:
    kind = reader.file.take(f"{block}.type")
    if (name := str(kind).lower()) in known:
        return name
    if kind is not None:
        problem = f"jzero has no {block}.type {kind!r:.60}. {suggest(name[:60], known)}"
        reader.file.problems.append(problem)
    elif reader.file.has(f"{block}.params"):
        reader.file.problems.append(f"The {block} block has no type. {suggest('', known)}")
    return None


def read_optimizer(reader: Reader) -> None:
    if (kind := _kind_of(reader, "optimizer", keys.OPTIMIZERS)) is None:
        return
    file, (name, params) = reader.file, keys.OPTIMIZERS[kind]
    if not file.take_as("optimizer.params.adam_w_mode", bool, True) and kind == "adam":
        name = "adam"
    stored = {k: v for k, v in reader.settings.items() if k == "optimizer.state_dtype"}
    reader.clear("optimizer.")
    reader.settings |= stored
    reader.settings["optimizer.name"] = name
    if name == "adagrad":
        reader.settings["optimizer.lr"] = 1e-2
    reader.has_rate = not is_auto(file.unread.get("optimizer.params.lr") or "auto")
    for key, field in params.items():
        reader.carry(f"optimizer.{field}", f"optimizer.params.{key}")
    if name == "muon" and (key := "optimizer.params.muon_lr") in file.unread:
        reader.settings.setdefault("optimizer.adam_lr", reader.final("optimizer.lr"))
        reader.carry("optimizer.lr", key)
    for switch in ("bias_correction", "amsgrad", "eps_inside_sqrt"):
        usual = getattr(Optimizer(), switch)
        if (value := file.take_as(key := f"optimizer.params.{switch}", bool, usual)) != usual:
            try:
                Optimizer.from_dict({"name": name, switch: value})
                reader.settings[f"optimizer.{switch}"] = value
            except NoEffectError:
                reader.lacking.append(f"{key}={value} for {kind}")


def read_narrow_state(reader: Reader) -> None:
    """Reads the keys for 16-bit masters and moments, which as in DeepSpeed need bf16."""
    names = {
        "bf16.bf16_master_weights_and_grads": "precision.master",
        "bf16.bf16_optimizer_states": "optimizer.state_dtype",
    }
    for key, name in names.items():
        if (switch := reader.file.take_as(key, bool)) is None:
            continue
        optimizer = Optimizer(name=reader.final("optimizer.name"))
        is_stateless = optimizer.name == "sgd" and not reader.final("optimizer.momentum")
        if switch and reader.final("precision.dtype") != "bf16":
            reader.file.notes.append(f"{key} has no effect, since bf16 is off.")
        elif switch and optimizer.is_one_bit and name not in reader.changes:
            reader.lacking.append(f"{key}=True with a 1-bit optimizer")
        elif switch and name == "optimizer.state_dtype" and is_stateless:
            reader.file.notes.append(f"{key} has no effect, since SGD without momentum has none.")
        elif switch:
            reader.settings[name] = "bf16"
            if name == "precision.master":
                reader.settings.setdefault("precision.grad_dtype", "bf16")
        elif reader.settings.get(name) == "bf16":
            reader.settings[name] = "fp32"


def read_schedule(reader: Reader) -> None:
    if (kind := _kind_of(reader, "scheduler", keys.SCHEDULERS)) is None:
        return
    file, (name, params) = reader.file, keys.SCHEDULERS[kind]
    rate, peak = reader.settings.get("optimizer.lr"), "scheduler.params.warmup_max_lr"
    reader.clear("schedule.")
    reader.settings |= {"schedule.name": name, **keys.SCHEDULE_DEFAULTS.get(name, {})}
    if name == "warmup" and peak not in file.unread:
        file.notes.append(
            "DeepSpeed's default has changed: without warmup_max_lr, WarmupLR now rises to the "
            "optimizer's rate, and so does jzero. Older releases rose to 1e-3."
        )
    elif name == "warmup_decay" and peak not in file.unread and rate not in (None, 1e-3):
        file.notes.append(
            "Without warmup_max_lr, WarmupDecayLR rises to 1e-3, as in DeepSpeed. "
            f"To use the optimizer's rate, set {peak} to {rate}."
        )
    elif reader.has_rate and is_auto(file.unread.get(peak)):
        file.unread[peak] = rate
    if name == "one_cycle":
        reader.settings["schedule.beta1_range"] = (
            file.take_as("scheduler.params.cycle_min_mom", float, 0.8),
            file.take_as("scheduler.params.cycle_max_mom", float, 0.9),
        )
        if interval := file.take_as(key := "scheduler.params.decay_step_size", int):
            reader.put("schedule.interval", key, interval)
    for key, field in params.items():
        target = "optimizer.lr" if field == "peak" else f"schedule.{field}"
        reader.carry(target, f"scheduler.params.{key}", required=key in keys.REQUIRED)
