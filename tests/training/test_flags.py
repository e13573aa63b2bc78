import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from nnx_fp8.models.config import GPT_PRESETS, VIT_PRESETS, GPTConfig
from nnx_fp8.recipes import CurrentScaling, DelayedScaling, MXFP8Scaling, RowwiseScaling
from nnx_fp8.scripts import train_gpt, train_vit
from nnx_fp8.scripts.common import devices, presets
from nnx_fp8.scripts.common.flags import Cluster, RunOptions
from nnx_fp8.training.config import OptimizerConfig, TrainConfig

GROUPS = (RunOptions, train_gpt.TextOptions, TrainConfig, OptimizerConfig, GPTConfig)


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Gives the flags that train_gpt.py would train with."""

    def read(line, file=None):
        seen = []
        monkeypatch.setattr(train_gpt, "make_job", lambda flags: flags)
        monkeypatch.setattr(train_gpt, "train_and_sample", seen.append)
        monkeypatch.chdir(tmp_path)
        if file is not None:
            (tmp_path / "file.yaml").write_text(file)
        train_gpt.main(line.split() + ([] if file is None else ["--config", "file.yaml"]))
        return seen[0]

    return read


def resolved(flags):
    return [*(flags.build(group) for group in GROUPS), flags.recipe()]


def test_the_command_line_is_over_the_file_and_the_file_over_the_preset(read):
    file = "preset: gpt2\nlayers: 2\nheads: 6\nlearning-rate: 3e-4\nbias: false\ngated: true"
    flags = read("--layers=3 --no-gated --kv_heads 2", file)
    assert flags.build(GPTConfig) == dataclasses.replace(
        GPT_PRESETS["gpt2"], layers=3, heads=6, kv_heads=2, bias=False
    )
    assert flags.build(OptimizerConfig).learning_rate == 3e-4
    assert flags.build(TrainConfig).steps == presets.GPT_SCHEDULES["gpt2"]["steps"]


def test_recipe_fields_are_flags_over_the_chosen_recipes_own_defaults(read):
    assert read("--history-len 4").recipe() == DelayedScaling(history_len=4)
    assert read("--recipe rowwise").recipe() == RowwiseScaling()
    assert read("", '{"recipe": "mxfp8", "scale_rounding": "floor"}').recipe() == MXFP8Scaling(
        scale_rounding="floor"
    )
    assert read("--recipe none").recipe() is None


@pytest.mark.parametrize("product", ["forward", "input_grad", "kernel_grad"])
def test_a_flag_leaves_one_product_out_of_fp8(read, product):
    flags = read(f"--recipe rowwise --no-quantize-{product.replace('_', '-')}")
    table = flags.recipe().table()._asdict()
    assert [name for name, casts in table.items() if casts.lhs is None] == [product]
    text = flags.to_yaml(flags.build(train_gpt.TextOptions), flags.build(GPTConfig), derived=[])
    assert read("", text).recipe() == flags.recipe()
    assert read(f"--quantize_{product}", text).recipe() == RowwiseScaling()


def test_the_written_config_reads_back_and_can_be_overridden(read):
    flags = read("--layers 2 --no-fast-forward --mesh data=2 --adam-epsilon 1e-9 --out 123")
    text = flags.to_yaml(flags.build(train_gpt.TextOptions), flags.build(GPTConfig), derived=[])
    again = resolved(read("", text))
    assert again[0] == dataclasses.replace(flags.build(RunOptions), config="file.yaml")
    assert again[1:] == resolved(flags)[1:]
    assert read("--recipe current", text).recipe() == CurrentScaling(fast_forward=False)
    assert read("--recipe none", text).recipe() is None
    assert read("--preset gpt2", text).build(GPTConfig) == dataclasses.replace(
        GPT_PRESETS["gpt2"], layers=2
    )


def test_fine_tuning_has_a_schedule_of_its_own(read):
    assert (
        read("--init-from x").build(OptimizerConfig).learning_rate
        == presets.GPT_FINE_TUNING["learning_rate"]
    )


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("learnig_rate: 1", "Did you mean 'learning_rate'"),
        ("zzz: 1", "those of --help-all"),
        ("steps: many", "from file.yaml"),
        ("steps: [1]", "steps must be one value"),
        ("gated: 1", "true or false"),
        ("tokenizer:", "tokenizer has no value"),
        ("steps: 1.000", "from file.yaml"),
        ("steps: 1\n  seed: 2", "in file.yaml, line 2"),
        ("batch_size: 1\nbatch-size: 2", "sets batch_size twice"),
        ('{"steps": 1, "steps": 2}', "sets steps twice"),
        ("version: 2", "Upgrade"),
        ("exclude: [[a]]", "exclude is nested. The limit"),
        ("steps: {a: 1}", "steps is nested"),
        pytest.param("steps: " + "[" * 40_000, "is nested. The limit", id="deep JSON in YAML"),
        pytest.param('{"steps": ' + "[" * 40_000, "is nested. The limit", id="deep JSON"),
        ("exclude: &a [*a]", "exclude is nested"),
        ("? [a]\n: b", "a key is nested"),
        ("exclude: !!set {<<: {a: 1}}", "neither YAML nor JSON"),
        pytest.param(
            f"data: &a {'x' * 1000}\nexclude: [{'*a,' * 1000}]",
            "aliases spelled out, is over the limit of 100,000",
            id="aliases",
        ),
        pytest.param(
            "".join(f"k{i}: &{i} [{f'*{i - 1},' * 9 if i else 'x'}]\n" for i in range(30)),
            "k1 is nested",
            id="aliases of aliases",
        ),
        pytest.param("#" * 100_001, "file.yaml is over the limit of 100,000 bytes", id="long"),
        ("just text", "must hold lines"),
        ("steps: !!python/name:os.getcwd", "neither YAML nor JSON"),
    ],
)
def test_a_bad_config_file_is_named(read, file, named, capsys):
    with pytest.raises(SystemExit) as exit_info:
        read("", file)
    assert exit_info.value.code == 2
    assert named in capsys.readouterr().err


@pytest.mark.parametrize(
    ("models", "schedules", "fine_tuning", "data"),
    [
        (GPT_PRESETS, presets.GPT_SCHEDULES, presets.GPT_FINE_TUNING, train_gpt.TextOptions),
        (VIT_PRESETS, presets.VIT_SCHEDULES, presets.VIT_FINE_TUNING, train_vit.ImageOptions),
    ],
)
def test_every_architecture_has_a_schedule_made_of_flags(models, schedules, fine_tuning, data):
    assert models.keys() == schedules.keys()
    groups = (RunOptions, TrainConfig, OptimizerConfig, data, type(models["tiny"]))
    names = {field.name for group in groups for field in dataclasses.fields(group)}
    assert all(schedule.keys() <= names for schedule in (*schedules.values(), fine_tuning))


@pytest.mark.parametrize("script", ["train_gpt", "train_vit"])
def test_help_loads_no_numerical_package(script):
    command = [sys.executable, "-X", "importtime", "-m", f"nnx_fp8.scripts.{script}", "--help-all"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tyro" in imported and not imported & {"jax", "numpy", "grain"}
    assert "--history-len" in done.stdout


def test_a_config_file_means_what_the_same_flags_would(read):
    flags = read("", "steps: 0100\nout: 1.10\ndata: 2024-01-02\nval_data: 12:30\ngrad_clip: .inf")
    same = "--steps 0100 --out 1.10 --data 2024-01-02 --val-data 12:30 --grad-clip inf"
    assert flags.given == read(same).given | {"config": "file.yaml"}
    assert flags.build(TrainConfig).steps == 100
    assert read("", '{"steps": 2000.0, "out": 2.0}').build(TrainConfig) == TrainConfig(2000, "2.0")
    tabs = read("", '{\n\t"steps": 7,\n\t"learning_rate": 1e-3,\n\t"mesh": null\n}')
    assert tabs.given == {"steps": 7, "learning_rate": 1e-3, "mesh": None, "config": "file.yaml"}


@pytest.mark.parametrize(
    ("file", "layers"), [("[a, '*.b']", ("a", "*.b")), ("a", ("a",)), ("[]", ()), ("", ())]
)
def test_a_config_file_excludes_one_layer_or_a_list(read, file, layers):
    assert read("", f"exclude: {file}\nsteps: 3").build(RunOptions).exclude == layers


def test_a_config_file_may_repeat_a_value_by_an_alias(read):
    config = read("", "eval_every: &n 7\ncheckpoint_every: *n").build(TrainConfig)
    assert (config.eval_every, config.checkpoint_every) == (7, 7)


@pytest.mark.parametrize(
    ("line", "shown"), [("--preset gpt2 --help", "100000)"), ("--help-all --preset=gpt2", "768)")]
)
def test_help_shows_the_defaults_of_the_chosen_preset(read, line, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        read(line)
    assert shown in capsys.readouterr().out


def test_the_slurm_example_has_a_cpu_for_each_gpu():
    page = (Path(__file__).parents[2] / "docs" / "scaling-out.md").read_text("utf-8")
    cpus, gpus = (
        re.search(rf"#SBATCH .*--{unit}-per-\w+=(\d+)", page) for unit in ("cpus", "gpus")
    )
    assert int(cpus[1]) >= int(gpus[1])


@pytest.mark.own_cache
def test_only_a_lone_process_gets_the_cache_of_compiled_programs():
    with devices.cached_compiles(Cluster()):
        assert jax.config.jax_compilation_cache_dir
    with devices.cached_compiles(Cluster(coordinator="127.0.0.1:1", processes=2)):
        assert not jax.config.jax_compilation_cache_dir


def test_data_on_the_command_line_replaces_a_files_mix_and_the_reverse(read):
    options = read("--data c", "mix: [a=1, b=2]").build(train_gpt.TextOptions)
    assert options.corpora() == [("c", 1)]
    options = read("--mix a=1 b=2", "data: c\nval_data: d").build(train_gpt.TextOptions)
    assert options.corpora() == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("line", "dtype"),
    [
        ("", "float32"),
        ("--optimizer adamw8", "bfloat16"),
        ("--lora-rank 4", "bfloat16"),
        ("--param-dtype bfloat16", "bfloat16"),
    ],
)
def test_plain_adamw_does_not_inherit_bfloat16_parameters(read, line, dtype):
    stored = GPTConfig(param_dtype="bfloat16")
    assert read(f"--init-from a {line}").architecture(GPTConfig, stored).param_dtype == dtype
