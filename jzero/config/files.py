"""Builds one `Config` from the files and overrides of a command line."""

import dataclasses
import functools
import inspect
import json
import runpy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import ml_collections

from jzero.config import deepspeed
from jzero.config.schema import Config
from jzero.config.section import NoEffectError, Section, convert, field_types, is_section
from jzero.errors import ConfigError, suggest, warn
from jzero.text import read_text


def load(
    config_file: str | None = None,
    gin_files: Sequence[str] = (),
    gin_params: Sequence[str] = (),
    deepspeed_file: str | None = None,
    overrides: Mapping[str, str] | None = None,
) -> Config:
    """Later arguments win over earlier ones. `overrides` maps dotted names to text."""
    changes = {name: _parse_override(name, text) for name, text in (overrides or {}).items()}
    settings = {}
    if config_file:
        is_resolved = config_file.lower().endswith(".json")
        settings = (
            _read_resolved(config_file)
            if is_resolved
            else _read_ml_collections(config_file, changes)
        )
    if gin_files or gin_params:
        settings |= _read_gin(gin_files, gin_params)
    if deepspeed_file:
        # Overrides go in first as well, so that they can fill an "auto".
        base = deepspeed.nest(settings | changes)
        settings = deepspeed.flatten(deepspeed.translate(deepspeed_file, base))
    while True:
        try:
            return Config.from_dict(deepspeed.nest(settings | changes))
        except NoEffectError as error:
            # A flag that picks another schedule, say, drops what the files said about the old one.
            if error.name in changes or error.because not in changes:
                raise
            del settings[error.name]
            warn(f"With {error.because}={changes[error.because]}, {error.name} has no effect.")


def all_settings(section: type[Section] = Config) -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """The dotted name, type and field of each setting."""
    for field in dataclasses.fields(section):
        kind = field_types(section)[field.name]
        if is_section(kind):
            yield from all_settings(kind)
        elif "doc" in field.metadata:
            yield section.prefix + field.name, kind, field


def _parse_override(name: str, text: str) -> Any:
    kinds = {name: kind for name, kind, _ in all_settings()}
    if name not in kinds:
        raise ConfigError(f"There is no setting {name!r}. {suggest(name, kinds)}")
    return convert(text, kinds[name], name)


def as_json(config: Config) -> str:
    """Every setting, in the form that `load` reads back from a .json file."""
    settings = dataclasses.asdict(config)
    if not config.unfilled:
        del settings["unfilled"]
    return json.dumps(settings, indent=2) + "\n"


def _read_resolved(path: str) -> dict[str, Any]:
    content = deepspeed.parse(path)
    if content.keys() & {"train_batch_size", "train_micro_batch_size_per_gpu", "zero_optimization"}:
        raise ConfigError(f"{path} is a DeepSpeed config. Pass it with --deepspeed, not --config.")
    return deepspeed.flatten(content)


def _read_ml_collections(path: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    if not Path(path).is_file():
        raise ConfigError(f"There is no config file {path}. Try --config=configs/tiny.py.")
    if not path.endswith(".py"):
        raise ConfigError(
            f"--config takes a Python file or a run's resolved config, not {path}. "
            "Pass a gin file with --gin_file, and DeepSpeed JSON with --deepspeed."
        )
    try:
        config = runpy.run_path(path).get("get_config", lambda: None)()
    except Exception as cause:  # the user's own code, which may raise anything
        raise ConfigError(f"{path}{_line_of(cause, path)} fails: {cause!r}") from cause
    if isinstance(config, Config):
        config = dataclasses.asdict(config)
    if not isinstance(config, Mapping | ml_collections.ConfigDict):
        raise ConfigError(f"{path} needs a function get_config() that returns a ConfigDict.")
    if isinstance(config, ml_collections.ConfigDict):
        # Settings that the file derives from others by reference must follow an override.
        present = deepspeed.flatten(config.to_dict())
        with config.ignore_type():
            for name in changes.keys() & present.keys():
                section, _, field = name.rpartition(".")
                (config[section] if section else config)[field] = changes[name]
        config = config.to_dict()
    return deepspeed.flatten(config)


def _line_of(error: Exception, path: str) -> str:
    frames = inspect.getinnerframes(error.__traceback__) if error.__traceback__ else []
    lines = [frame.lineno for frame in frames if frame.filename == path]
    return f", line {lines[-1]}," if lines else ""


@functools.cache
def _gin_sections() -> dict[str, Any]:
    """Makes each section known to gin by its class name, as in `Zero.stage = 3`."""

    def register(section: type[Section]) -> Any:
        # A stand-in that takes any name leaves misspellings to the schema's own message.
        return gin.configurable(section.__name__, module="jzero")(lambda **settings: settings)

    sections = [Config, *filter(is_section, field_types(Config).values())]
    return {section.prefix: register(section) for section in sections}


def _read_gin(paths: Sequence[str], params: Sequence[str]) -> dict[str, Any]:
    sections = _gin_sections()
    sources = [(path, read_text(path, ConfigError)) for path in paths]
    gin.clear_config()
    try:
        for source, text in [*sources, *(("--gin_param", param) for param in params)]:
            try:
                gin.parse_config(text)
            except Exception as cause:  # gin passes on the errors of Python's tokenizer
                raise ConfigError(f"Cannot read {source} as gin: {cause}") from cause
        bound = {prefix: settings() for prefix, settings in sections.items()}
    except ConfigError:
        raise
    except (TypeError, ValueError) as cause:
        raise ConfigError(f"A gin macro or reference has no value: {cause}") from cause
    finally:
        gin.clear_config()
    return {prefix + name: v for prefix, values in bound.items() for name, v in values.items()}
