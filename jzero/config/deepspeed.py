"""Translates a DeepSpeed config into the nested dict of a `Config`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import hjson

from jzero.config import deepspeed_keys as keys
from jzero.config.placement import Offload
from jzero.config.section import convert
from jzero.errors import ConfigError, suggest, warn
from jzero.text import read_text

Settings = dict[str, Any]  # flat, by dotted name


def translate(
    source: str | os.PathLike[str] | Mapping[str, Any], base: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The file's settings over those of `base`, which also fills in each "auto".

    A batch, optimizer or schedule in the file replaces the base's as a whole, so that the run is
    the one that DeepSpeed would make.
    """
    content = source if isinstance(source, Mapping) else parse(source)
    reader = _Reader(flatten(content), flatten(base or {}))
    reader.refuse_what_is_lacking()
    reader.read_direct()
    reader.read_mesh()
    reader.read_offload()
    reader.read_precision()
    reader.read_optimizer()
    reader.read_schedule()
    reader.report_the_rest()
    return nest({**reader.settings, "unfilled": tuple(reader.unfilled)})


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in tree.items():
        is_block = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}.") if is_block else {f"{prefix}{key}": value})
    return flat


def nest(flat: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, field = name.partition(".")
        if field and isinstance(tree.setdefault(section, {}), dict):
            tree[section][field] = value
        elif not field:
            tree[name] = value
    return tree


def parse(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for key, value in pairs:
            if key in block:
                raise ConfigError(f"{path} has the key {key!r} twice in one block. Remove one.")
            block[key] = value
        return block

    try:
        content = hjson.loads(read_text(path, ConfigError), object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as cause:
        raise ConfigError(f"{path}, line {cause.lineno}, is not JSON: {cause.msg}") from cause
    except (IndexError, OverflowError, RecursionError) as cause:  # hjson's, on some broken files
        raise ConfigError(f"{path} is not JSON. Check its brackets, quotes and numbers.") from cause
    if not isinstance(content, Mapping):
        raise ConfigError(f"{path} must hold one JSON object, but holds {content!r:.40}.")
    return content


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def _is_in(key: str, blocks: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{block}.") for block in blocks)


class _Reader:
    """Takes keys out of `unread` as it translates them, so that none is passed over."""

    def __init__(self, unread: Settings, base: Settings) -> None:
        old_names = {"bfloat16": "bf16"}
        self.unread: Settings = {}
        for key, value in unread.items():
            block, dot, rest = key.partition(".")
            value = 0 if value is None and key == "gradient_clipping" else value
            if value is not None:
                self.unread[old_names.get(block, block) + dot + rest] = value
        self.base = base
        self.settings = dict(base)
        self.unfilled: list[str] = []
        self.known = [*keys.NO_EFFECT, *keys.LACKING]

    def take(self, key: str, default: Any = None) -> Any:
        self.known.append(key)
        return self.unread.pop(key, default)

    def take_all(self, block: str, names: Mapping[str, str], section: str) -> Settings:
        """The keys of `block` that are present, under jzero's names within `section`."""
        found = {}
        for key, name in names.items():
            value = self.take(block + key)
            if _is_auto(value):
                value = self.base.get("optimizer.lr" if name == "peak" else section + name)
                if value is None and not (name == "total_steps" and "steps" in self.base):
                    self.unfilled.append(block + key)
            if value is not None:
                found[name] = value
        return found

    def replace(self, section: str, values: Settings) -> None:
        kept = {name: v for name, v in self.settings.items() if not name.startswith(section)}
        self.settings = kept | {section + name: value for name, value in values.items()}

    def refuse_what_is_lacking(self) -> None:
        lacking = []
        for key, off in keys.LACKING.items():
            value = self.unread.pop(key, off[0])
            if value not in off and str(value).lower() not in [str(v).lower() for v in off]:
                lacking.append(f"{key}={value!r}")
        for block in keys.LACKING_BLOCKS:
            inside = {k: self.unread.pop(k) for k in list(self.unread) if _is_in(k, [block])}
            switch = inside.get(f"{block}.enabled", inside.get(block))
            if inside and str(switch).lower() != "false":
                lacking.append(block)
        if lacking:
            clipping = any("max_grad_norm" in key for key in lacking)
            raise ConfigError(
                f"jzero does not support {', '.join(lacking)}. Remove or switch off each."
                + (" To clip, set gradient_clipping." if clipping else "")
            )

    def read_direct(self) -> None:
        if (old_switch := self.unread.pop("zero_optimization", None)) is not None:
            stage = int(convert(old_switch, bool, "zero_optimization"))
            self.unread["zero_optimization.stage"] = stage
        self.settings.setdefault("clip_norm", 1.0)  # DeepSpeed's default
        batch = {key: name for key, name in keys.DIRECT.items() if name.startswith("batch.")}
        autos = [key for key in batch if _is_auto(self.unread.get(key))]
        given = {batch[k]: v for k in batch if (v := self.take(k)) is not None and k not in autos}
        sizes = {"batch.size", "batch.micro"}
        if sizes & given.keys() and not (autos and len(given) == 1):
            self.replace("batch.", {})
        self.settings |= given
        if not sizes & self.settings.keys():
            self.unfilled += autos or ["train_batch_size"]
        self.settings |= self.take_all("", keys.DIRECT, "")
        for key, name in keys.TUNABLE.items():
            if not _is_auto(value := self.take(key, "auto")):
                self.settings[name] = value

    def read_mesh(self) -> None:
        for key, name in keys.MESH.items():
            if not _is_auto(size := self.take(key, 0)) and convert(size, int, key) > 1:
                self.settings[name] = size
        if (split := self.take("pipeline.partition")) is not None:
            self.settings["pipeline.split"] = "cost" if split == "best" else split
        key = "pipeline.activation_checkpoint_interval"
        if convert(self.take(key, 0), int, key):
            self.settings["recompute"] = "full"

    def offload_device(self, block: str, *old_names: str) -> str | None:
        """What the file asks for, if it says anything."""
        key = f"zero_optimization.{block}.device"
        device = self.take(key)
        device = None if _is_auto(device) else device
        if device is not None:
            device = convert(device, Literal["none", "cpu", "nvme"], key)
        for old in (f"zero_optimization.{name}" for name in old_names):
            if (value := self.take(old)) is None or _is_auto(value):
                continue
            if convert(value, bool, old) and device not in (None, "cpu"):
                raise ConfigError(f"{old} is true, but {key} is {device!r}. Remove {old}.")
            device = "cpu" if convert(value, bool, old) else device or "none"
        return device

    def read_offload(self) -> None:
        key = "zero_optimization.stage"
        stage = convert(self.settings.get("zero.stage", 0), Literal[0, 1, 2, 3], key)
        optimizer = self.offload_device("offload_optimizer", "cpu_offload")
        params = self.offload_device("offload_param", "cpu_offload_param", "cpu_offload_params")
        if params not in (None, "none") and stage != 3:
            warn(f"offload_param acts only at ZeRO stage 3, so at stage {stage} it has no effect.")
            params = "none"
        chosen: Settings = {"optimizer": optimizer, "params": params}
        if optimizer is not None:
            chosen["gradients"] = "cpu" if optimizer != "none" and stage >= 2 else "none"
        key = "activation_checkpointing.cpu_checkpointing"
        if not _is_auto(value := self.take(key, "auto")):
            chosen["activations"] = "cpu" if convert(value, bool, key) else "none"
        self.settings |= {f"offload.{k}": v for k, v in chosen.items() if v is not None}
        if optimizer not in (None, "none"):
            ratio = self.take("zero_optimization.offload_optimizer.ratio", "auto")
            self.settings |= {} if _is_auto(ratio) else {"offload.ratio": ratio}
        if {optimizer, params} & {"cpu", "nvme"}:
            key = "zero_optimization.sub_group_size"
            if not _is_auto(size := self.take(key, "auto")):
                own = convert(self.settings.get("offload.slice_mib", Offload.slice_mib), float, key)
                self.settings["offload.slice_mib"] = min(own, 4 * convert(size, int, key) / 2**20)
        blocks = {"offload_optimizer": optimizer, "offload_param": params}
        self.read_nvme_path([block for block, device in blocks.items() if device == "nvme"])

    def read_nvme_path(self, blocks: list[str]) -> None:
        names = [f"zero_optimization.{block}.nvme_path" for block in blocks]
        paths = [path for name in names if not _is_auto(path := self.take(name, "auto"))]
        if paths:
            self.settings["offload.nvme_path"] = paths[0]
            if paths[-1] != paths[0]:
                warn(f"jzero keeps all swap files in one folder: {paths[0]}, not {paths[-1]}.")
        elif names and not self.settings.get("offload.nvme_path"):
            self.settings["offload.nvme_path"] = "auto"
            self.unfilled.append(names[0])

    def read_precision(self) -> None:
        enabled = []
        for dtype in ("fp16", "bf16"):
            key = f"{dtype}.enabled"
            value = self.take(key)
            if _is_auto(value):
                if not self.base:
                    self.unfilled.append(key)
            elif value is not None and convert(value, bool, key):
                enabled.append(dtype)
            elif value is not None and self.settings.get("precision.dtype") == dtype:
                self.settings["precision.dtype"] = "fp32"
        if len(enabled) > 1:
            raise ConfigError("fp16.enabled and bf16.enabled are both true. Switch one off.")
        if enabled:
            self.settings["precision.dtype"] = enabled[0]
        scale = {
            f"loss_scale.{name}": self.take(f"fp16.{k}") for k, name in keys.LOSS_SCALE.items()
        }
        if self.settings.get("precision.dtype") == "fp16":
            self.settings |= {k: v for k, v in scale.items() if v is not None and not _is_auto(v)}

    def kind_of(self, block: str, known: Mapping[str, Any]) -> str | None:
        kind = self.take(f"{block}.type")
        if kind is None:
            if any(_is_in(key, [block]) for key in self.unread):
                raise ConfigError(f"The {block} block has no type. {suggest('', known)}")
            return None
        if (name := str(kind).lower()) not in known:
            raise ConfigError(f"jzero has no {block}.type {kind!r}. {suggest(name, known)}")
        return name

    def read_optimizer(self) -> None:
        name = self.kind_of("optimizer", keys.OPTIMIZERS)
        if name is None:
            return
        values = self.take_all("optimizer.params.", keys.OPTIMIZERS[name], "optimizer.")
        key = "optimizer.params.adam_w_mode"
        if convert(self.take(key, True), bool, key) and name == "adam":
            name = "adamw"
        if name == "adagrad":
            values.setdefault("lr", 1e-2)
        if "muon_lr" in values:
            values.setdefault("adam_lr", values.get("lr", 1e-3))
            values["lr"] = values.pop("muon_lr")
        self.replace("optimizer.", {"name": name, **values})

    def read_schedule(self) -> None:
        kind = self.kind_of("scheduler", keys.SCHEDULERS)
        if kind is None:
            return
        name, params = keys.SCHEDULERS[kind]
        if name == "one_cycle":
            required = ("scheduler.params.cycle_min_lr", "scheduler.params.cycle_max_lr")
            self.unfilled += [key for key in required if key not in self.unread]
        values = self.take_all("scheduler.params.", params, "schedule.")
        if name in ("warmup_decay", "range_test"):
            values.setdefault("peak", 1e-3)
        if name == "range_test":
            values.setdefault("interval", 2000)
        if name == "one_cycle":
            values["beta1_range"] = (values.pop("min_beta1", 0.8), values.pop("max_beta1", 0.9))
            values["interval"] = convert(values.get("interval", 0), int, "decay_step_size") or None
        if "peak" in values:
            self.settings["optimizer.lr"] = values.pop("peak")
        self.replace("schedule.", {"name": name, **values})

    def report_the_rest(self) -> None:
        idle = [key for key in self.unread if _is_in(key, keys.NO_EFFECT)]
        if idle:
            warn(f"These DeepSpeed keys have no effect in jzero: {', '.join(idle)}.")
        for key in self.unread:
            if key not in idle:
                warn(f"Ignoring the unknown DeepSpeed key {key!r}. {suggest(key, self.known)}")
