"""Unit tests of examples/workflow."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq.errors import InputError
from tests.support.recipes import EXAMPLES
from workflow import naming
from workflow.run_step import Step, run_step
from workflow.settings import load_preset

FLAGS = st.lists(
    st.sampled_from([("--lr", "1"), ("--lr", "-2"), ("--fp16",), ("--adam-betas", "(0.9, 0.98)")])
)
NEUTRAL_FLAGS = st.sampled_from([("--log-interval", "5"), ("--num-workers=0",), ("--no-progress-bar",)])


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@given(FLAGS, FLAGS, NEUTRAL_FLAGS)
def test_build_name_depends_on_every_flag_except_neutral_ones(first_flags, last_flags, neutral_flag):
    def build_name(*flags):
        return naming.build_name("run", [word for flag in flags for word in flag])

    name = build_name(*first_flags, neutral_flag, *last_flags)
    assert name == build_name(*first_flags, *last_flags)
    assert (name == build_name(*first_flags)) == (not last_flags)


def test_build_name_hashes_contents_of_file_and_path_of_other_directory(tmp_path):
    names = set()
    for text in ("a", "b"):
        (tmp_path / text).mkdir()
        (tmp_path / text / "model.pt").write_text(text)
        names.add(naming.build_name("run", [f"--restore-file={tmp_path / text}/model.pt"]))
        names.add(naming.build_name("run", ["--pretrained", str(tmp_path / text)]))
    shutil.copy(tmp_path / "a/model.pt", tmp_path / "copy.pt")
    names.add(naming.build_name("run", [f"--restore-file={tmp_path}/copy.pt"]))
    assert len(names) == 4


@pytest.mark.parametrize(
    ("path", "expected_phases"),
    [
        ("losses/rrm.py", {"training", "decoding", "scoring"}),
        ("decoding/search.py", {"decoding", "scoring"}),
        ("report/templates/page.css", {"scoring"}),
        ("integrations/transformers/trainer.py", set()),
    ],
)
def test_hash_code_changes_only_for_phases_that_use_file(tmp_path, monkeypatch, path, expected_phases):
    def hash_phases():
        return {phase: naming.hash_code.__wrapped__(phase) for phase in ("training", "decoding", "scoring")}

    assert (naming.ROOT / "divgen_fairseq" / path).exists()
    monkeypatch.setattr(naming, "ROOT", tmp_path)
    digests = hash_phases()
    (tmp_path / "divgen_fairseq" / path).parent.mkdir(parents=True)
    (tmp_path / "divgen_fairseq" / path).write_text("changed")
    assert {phase for phase, digest in hash_phases().items() if digest != digests[phase]} == expected_phases


def test_workflow_redecodes_but_only_warns_about_training_after_code_change(plan_recipe, monkeypatch, capsys):
    steps = plan_recipe("iwslt14")
    run = Path(steps[1].result).parent
    naming.DirectoryIndex(is_dry_run=False).find_directory(run.name)  # It records the current code.
    run.mkdir()
    for path in (run / "checkpoint_last.pt", run / "finished"):
        path.touch()
    assert plan_recipe("iwslt14") == [steps[0], *steps[2:]] and not capsys.readouterr().err

    for module in ("naming", "steps"):
        monkeypatch.setattr(f"workflow.{module}.hash_code", lambda phase: "changed")
    assert {step.kind for step in plan_recipe("iwslt14") if step not in steps} == {"decode"}
    assert f"warning: reusing {run}, from another version" in capsys.readouterr().err


def test_find_directory_returns_writable_path_after_legacy_run_is_deleted():
    Path("run-new").symlink_to("run-legacy")
    naming.DirectoryIndex(is_dry_run=False).find_directory("run-new").mkdir(exist_ok=True)
    assert Path("run-new").is_dir()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo done training", "has no checkpoint_last.pt"),
        ("touch run/checkpoint_last.pt", "exited before its last update"),
    ],
)
def test_run_step_leaves_training_unfinished_without_checkpoint_or_last_update(script, message):
    with pytest.raises(InputError, match=message):
        run_step(Step("train", "run/finished", ["sh", "-c", script]))
    assert not Path("run/finished").exists()


def test_run_step_continues_training_after_unparsable_progress_line(capfd):
    lines = ['valid | {"epoch": 1}{"epoch": 1}', "train_inner | {}", 'valid | {"epoch": 2, "valid_ppl": "3"}']
    script = 'touch run/checkpoint_last.pt; printf "%s\\n" "$@" "done training"'
    run_step(Step("train", "run/finished", ["sh", "-c", script, "sh", *lines]))
    assert "run, epoch 2: done, validation perplexity 3" in capfd.readouterr().err
    assert Path("run/finished").exists()


def test_run_step_keeps_no_result_of_failed_command(capfd):
    with pytest.raises(InputError, match="sh failed with status 3"):
        run_step(Step("decode", "test.log", ["sh", "-c", "echo partial; echo the cause >&2; exit 3"]))
    assert "the cause" in capfd.readouterr().err.splitlines() and not Path("test.log").exists()


def test_run_step_requires_gpu_on_the_machine_that_trains(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("class cuda: is_available, device_count = bool, lambda: 1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    with pytest.raises(InputError, match="torch finds 0"):
        run_step(Step("train", "run/finished", ["absent"], gpu_count=1))


@pytest.mark.parametrize(
    ("variable", "is_rejected"),
    [
        ("WORLD_SIZE=2", False),
        ("WORLD_SIZE=1", True),
        ("SLURM_STEP_NUM_TASKS=2", False),
        ("SLURM_STEP_NUM_TASKS=1", False),
        ("SLURM_STEP_NUM_TASKS=16", True),
        ("OTHER=1", False),
    ],
)
def test_run_step_rejects_launcher_with_wrong_rank_count(variable, is_rejected, capfd):
    step = Step("train", "run/finished", ["true", "--distributed-world-size", "2"], ["env", variable])
    with pytest.raises(InputError, match="--ranks is 2" if is_rejected else "before its last update"):
        run_step(step)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("top_ks=(2 5)", "is not TOML"),
        ("topks = [2]", "unknown key topks"),
        ('updates = "many"', "updates must have the type of 100000"),
        ('base = "large"', "paper or small"),
        ("combinations = [1]", "combinations must have the type"),
        ("top_ks = [2.5]", "top_ks must have the type"),
        ("updates = -1", "no negative number"),
        ("gigabytes_per_run = nan", "gigabytes_per_run must"),
    ],
)
def test_load_preset_rejects_invalid_file(text, message):
    Path("custom.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_preset(EXAMPLES / "dialogue", "custom.toml")


def test_load_preset_extends_base_with_bom_and_crlf():
    Path("my size.toml").write_bytes(b'\xef\xbb\xbfbase = "small"\r\n\r\nupdates = 7\r\n')
    preset = load_preset(EXAMPLES / "dialogue", "my size.toml")
    assert (preset["updates"], preset["vocab_size"], preset["combined_lambdas"]) == (7, 8000, [0.4, 0.6])


def test_load_preset_accepts_float_where_small_preset_has_integer():
    Path("custom.toml").write_text('base = "small"\nmin_baseline_bleu = 20.5\nstrong_alphas = [2.5, 3]')
    assert load_preset(EXAMPLES / "iwslt14", "custom.toml")["min_baseline_bleu"] == 20.5


@pytest.mark.parametrize(
    ("recipe", "text", "message"),
    [
        ("iwslt14", 'start = "al"', "start must be table or all"),
        ("iwslt14", "validation_shards = 0", "validation_shards must not be"),
        ("iwslt14", 'optimizer = "--adam-betas \'(0.9"', "No closing quotation in the flags"),
        ("dialogue", "shared_percent = 100", "below 100"),
        ("personachat", 'sources = ["whole"]', "full, divide or part"),
        ("personachat", "methods = { block = 3 }", "methods must have the type"),
    ],
)
def test_sweep_rejects_invalid_preset_value(plan_recipe, recipe, text, message):
    Path("custom.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        plan_recipe(f"{recipe} --size custom.toml")


@pytest.mark.parametrize("option", ["--size", "--data", "--out"])
def test_sweep_rejects_empty_value_after_equals_sign(plan_recipe, capsys, option):
    with pytest.raises(SystemExit):
        plan_recipe(f"iwslt14 {option}=")
    assert f"{option} needs a value" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command_line",
    [
        "personachat -- --seed 2",
        "personachat -- --rrm-alpha=1",
        "dialogue -- --itf-lambda 0.4",
        "dialogue -- --arch residual_lstm",
        "dialogue -- --distributed-world-size 2",
    ],
)
def test_sweep_rejects_training_flag_that_overrides_every_system(plan_recipe, command_line):
    with pytest.raises(InputError, match="would override every system's own"):
        plan_recipe(command_line)


def test_snakefile_runs_step_from_path_with_braces_and_spaces(tmp_path):
    directory = shutil.copytree(EXAMPLES / "workflow", tmp_path / "my {checkout}/workflow")
    script = f"""
        import argparse, sys
        sys.path.insert(0, {str(directory.parent)!r})
        from workflow.scheduler import Step, run_with_snakemake
        settings = argparse.Namespace(profile=None, jobs=1, ranks=1, device_lists=[], gpu_count=0)
        run_with_snakemake([Step("decode", "test.log", ["echo", "{{a}} $b"])], settings)"""
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
    assert Path("test.log").read_text() == "{a} $b\n"
