"""The schema and its readers."""

import dataclasses
import json
import re

import pytest
from reference import ROOT

import jzero
from jzero import Config, ConfigError
from jzero.config import files

TINY = str(ROOT / "configs" / "tiny.py")
DEEPSPEED = {
    "train_batch_size": 16,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.9, 0.95]}},
    "zero_optimization": {"stage": 2},
    "fp16": {"enabled": True, "loss_scale": 0, "loss_scale_window": 500},
}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"zero": {"stge": 3}}, "no setting 'zero.stge'. Did you mean 'zero.stage'"),
        ({"zero": {"stage": 4}}, "zero.stage is 4. It must be one of 0, 1, 2, 3"),
        ({"zero": {"stage": True}}, "zero.stage is True"),
        ({"zero": 3}, "group of settings, such as zero.stage"),
        ({"steps": 1.5}, "steps is 1.5. It must be a whole number"),
        ({"batch": {"size": 0}}, "batch.size is 0. Set it to 1 or more"),
        ({"optimizer": {"lr": float("nan")}}, "finite number"),
        ({"optimizer": {"betas": [0.9]}}, "list of 2 values"),
        ({"optimizer": {"betas": [0.9, 1]}}, "under 1"),
        ({"optimizer": {"momentum": 0.9}}, "momentum=0.9 has no effect with optimizer.name=adamw"),
        ({"schedule": {"warmup_steps": 5}}, "no effect with schedule.name=constant"),
        ({"loss_scale": {"window": 5}}, "no effect with precision.dtype=fp32"),
        ({"model": {"pretrained": "x", "layers": 2}}, "no effect with model.pretrained"),
    ],
)
def test_bad_setting_is_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        Config(**settings)


def test_config_is_frozen_hashable_and_survives_a_dict():
    config = Config.from_deepspeed(DEEPSPEED)
    assert len({config, Config.from_dict(json.loads(json.dumps(dataclasses.asdict(config))))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.zero.stage = 1


def test_deepspeed_config_equals_the_native_one():
    assert Config.from_deepspeed(DEEPSPEED) == Config(
        batch={"size": 16},
        optimizer={"lr": 3e-4, "betas": (0.9, 0.95)},
        zero={"stage": 2},
        precision={"dtype": "fp16"},
        loss_scale={"window": 500},
        clip_norm=1,
    )


def test_deepspeed_mesh_keys():
    config = Config.from_deepspeed(
        {
            "pipeline": {"stages": 4, "schedule": "zero_bubble", "partition": "uniform"},
            "tensor_parallel": {"autotp_size": 2},
            "zero_optimization": {"stage": 3, "mics_shard_size": 8},
        }
    )
    native = Config(pipeline={"stages": 4, "schedule": "zero_bubble", "split": "uniform"})
    assert (config.pipeline, config.mesh.tensor, config.mesh.shard) == (native.pipeline, 2, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_deepspeed_file_as_people_write_it(encoding, tmp_path):
    text = """// no outer braces, a trailing comma, quoted numbers
    "train_batch_size": 1.6e1,
    "optimizer": {"type": "adamw", "params": {"lr": "3e-4", "betas": [0.9, 0.95],}},
    "zero_optimization": {"stage": "2", "offload_optimizer": {"device": "none"}},
    "fp16": {"enabled": "true", "loss_scale_window": 5e2}, "amp": {"enabled": false}
    """
    path = tmp_path / "ds.json"
    path.write_text(text, encoding, newline="\r\n")
    assert Config.from_deepspeed(path) == Config.from_deepspeed(DEEPSPEED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zero_optimization": {"offload_optimizer": {"device": "gpu"}}}, "device is 'gpu'"),
        ({"sequence_parallel_size": 2, "amp": {"enabled": True}}, "sequence_parallel_size=2, amp"),
        ({"optimizer": {"type": "Adamm"}}, "Did you mean 'adam"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "set gradient_clipping"),
        ({"scheduler": {"params": {"warmup_num_steps": 1}}}, "has no type"),
        ({"bf16": {"enabled": True}}, "both true"),
    ],
)
def test_what_jzero_lacks_is_refused_by_name(changes, message):
    with pytest.raises(ConfigError, match=message):
        Config.from_deepspeed(DEEPSPEED | changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n"b": [}', "line 3"),
        ('{"fp16": {}, "fp16": {}}', "'fp16' twice"),
        ("[1]", "one JSON object"),
        ("", "is empty"),
    ],
)
def test_broken_deepspeed_file(text, message, tmp_path):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Config.from_deepspeed(tmp_path / "ds.json")


def test_no_deepspeed_key_is_ignored_in_silence():
    extra = {"zero_optimization": {"stag": 3, "overlap_comm": True}}
    with pytest.warns(jzero.JzeroWarning) as caught:
        Config.from_deepspeed(DEEPSPEED | extra)
    no_effect, unknown = (str(warning.message) for warning in caught)
    assert "no effect in jzero: zero_optimization.overlap_comm." in no_effect
    assert "Did you mean 'zero_optimization.stage'" in unknown


AUTO = {
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
}


def test_unfilled_autos_are_named_together():
    config = Config.from_deepspeed(AUTO)
    names = "train_batch_size, gradient_clipping, bf16.enabled, optimizer.params.lr"
    with pytest.raises(ConfigError, match=re.escape(names)):
        jzero.initialize(lambda *_: 0.0, config=config)


def test_training_config_fills_the_autos(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(AUTO))
    assert files.load(TINY, deepspeed_file=str(tmp_path / "ds.json")) == files.load(TINY)


def test_gin_and_ml_collections_describe_one_run():
    assert files.load(gin_files=[TINY.replace(".py", ".gin")]) == files.load(TINY)


def test_order_of_precedence(tmp_path):
    (tmp_path / "ds.json").write_text('{"train_micro_batch_size_per_gpu": 2, "steps_per_print": 3}')
    gin = ["N = 7", "Config.steps = %N", "Log.every = 1", "Config.seed = 1"]
    config = files.load(TINY, [], gin, str(tmp_path / "ds.json"), {"seed": "2"})
    assert (config.data.length, config.steps, config.log.every, config.seed) == (64, 7, 3, 2)
    assert (config.batch.size, config.batch.micro) == (None, 2)


def test_override_reaches_settings_that_refer_to_it(tmp_path):
    (tmp_path / "run.py").write_text(
        "import ml_collections\n"
        "def get_config():\n"
        "    config = ml_collections.ConfigDict({'steps': 100, 'log': {}})\n"
        "    config.log.every = config.get_ref('steps') // 10\n"
        "    return config\n"
    )
    assert files.load(str(tmp_path / "run.py"), overrides={"steps": "50"}).log.every == 5


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs" / "settings.md").read_text()
    rows = [
        f"| `{name}` | `{field.default!r}` | {field.metadata['doc']} |"
        for name, _, field in files.all_settings()
    ]
    assert [line for line in manual.splitlines() if re.match(r"\| `[a-z]", line)] == rows


def test_flag_that_changes_a_choice_drops_the_files_settings_for_the_old_one():
    with pytest.warns(jzero.JzeroWarning, match=r"schedule\.warmup_steps has no effect"):
        assert files.load(TINY, overrides={"schedule.name": "constant"}).schedule.name == "constant"
    with pytest.raises(ConfigError, match="has no effect"):
        files.load(TINY, overrides={"schedule.name": "constant", "schedule.warmup_steps": "5"})
