import shutil

import pytest

from tests.support.commands import SCRIPTS, CommandResult
from tests.support.iwslt14 import TEST_SETS, write_archive
from tests.support.recipes import EXAMPLES, run_bash, run_recipe

pytestmark = pytest.mark.skipif(not shutil.which("java"), reason="the recipe requires Java")

# The paper's preset at a tiny size. An epoch is two updates.
TINY_PRESET = """
needs_gpu = false
gigabytes_per_run = 0
model = '''--arch local_joint_attention_iwslt_de_en --decoder-layers 1 --decoder-embed-dim 16
    --decoder-ffn-embed-dim 16 --max-target-positions 24'''
archive_vocabulary = "--vocab-size 60"
text_vocabulary = "--vocab-size 60"
tokens_per_update = 400
averaged_epochs = 2
baseline_schedule = "--lr 0.01 --max-epoch 2 --num-workers 0"
seeds = [1]
baseline_seeds = [1]
other_seeds = [1]
alphas = [0.3]
repeat_controls = [1]
combined_length_penalties = [1.7]
"""


@pytest.fixture
def run_iwslt14_recipe(commands, toy_text, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_PRESET)
    (tmp_path / "text").mkdir()
    archive_members = {}
    for side, language in (("src", "de"), ("tgt", "en")):
        lines = (toy_text / f"train.{side}").read_text().splitlines(keepends=True)
        (tmp_path / "text" / f"train.{language}").write_text("".join(lines[:64]))
        (tmp_path / "text" / f"valid.{language}").write_text("".join(lines[64:76]))
        archive_members[f"train.tags.de-en.{language}"] = "".join(lines[:70])
        for index, name in enumerate(TEST_SETS):
            segments = (f'<seg id="1">{line.strip()}</seg>\n' for line in lines[70:85][index::5])
            archive_members[f"IWSLT14.{name}.de-en.{language}.xml"] = "".join(segments)
    write_archive(tmp_path / "my copy.tgz", archive_members)
    return lambda flags="", data_directory="'my copy.tgz'": run_recipe(
        commands,
        "iwslt14/run.sh",
        f"--size tiny.toml --data {data_directory} --out 'my results'",
        flags,
        cwd=tmp_path,
    )


def test_iwslt14_recipe_runs_stages_separately_and_prints_tables(run_iwslt14_recipe, commands, tmp_path):
    run_iwslt14_recipe("--stage baseline").assert_fails_with("--stage prepare")
    assert "fairseq-train" not in run_iwslt14_recipe("--stage prepare").output
    assert run_iwslt14_recipe("--stage baseline").stderr.count("$ fairseq-train") == 1

    full_run = run_iwslt14_recipe()
    assert full_run.returncode == 0, full_run.output
    train_commands = [line for line in full_run.stderr.splitlines() if line.startswith("$ fairseq-train")]
    assert len(train_commands) == 3  # The control, RRM and Euclidean RRM.
    assert all("--token-table-from baseline-seed1" in line for line in train_commands)
    assert "(without constraints:" in full_run.stdout
    generate_commands = [
        line for line in full_run.stderr.splitlines() if line.startswith("$ fairseq-generate")
    ]
    is_validation = ["--gen-subset valid" in line for line in generate_commands]
    assert is_validation == sorted(is_validation, reverse=True)
    assert all("averaged-last-2.pt" in line for line in generate_commands)
    for word in ("baseline", "control", "rrm-0.3", "euclidean", "block-3-grams", "best", "35.61", "short"):
        assert word in full_run.stdout.lower()
    assert len(list(tmp_path.glob("my results/*.html"))) == 3 and " length meteor " in full_run.stderr

    rerun = run_iwslt14_recipe("--stage report")
    assert (rerun.stdout, "$ " in rerun.stderr) == (full_run.stdout, False)
    run_iwslt14_recipe("--stage report -- --dropout 0").assert_fails_with("--stage baseline")

    script = f"import runpy; runpy.run_path('{EXAMPLES}/iwslt14/diagnose_rrm.py', run_name='__main__')"
    (data_directory,), (control_checkpoint, *_) = (
        tmp_path.glob(f"my results/{name}") for name in ("data-*", "control-*/averaged-last-2.pt")
    )
    alpha, *distances, gradient = (
        commands.python(script, data_directory, control_checkpoint).stdout.splitlines()[-1].split()[-5:]
    )
    assert float(alpha) == float(gradient) == 0
    assert all(0 < float(distance) < 2 for distance in distances)


def test_iwslt14_recipe_rejects_empty_alphas(run_iwslt14_recipe, tmp_path):
    (tmp_path / "tiny.toml").write_text("alphas = []")
    run_iwslt14_recipe().assert_fails_with("alphas")


def test_iwslt14_recipe_divides_max_tokens_between_two_ranks(run_iwslt14_recipe, tmp_path):
    launcher = f"{SCRIPTS}/python -m torch.distributed.run --standalone --nproc-per-node 2 --no-python"
    launcher += f" env PATH={SCRIPTS}:/bin"  # The fork server's commands would not inherit a rank.
    run_iwslt14_recipe("--stage prepare", "text")
    result = run_iwslt14_recipe(f"--stage baseline --ranks 2 --launcher '{launcher}'", "text")
    assert result.returncode == 0, result.output
    (log,) = tmp_path.glob("my results/baseline-*/train.log")
    assert "training on 2 devices" in log.read_text()
    assert "max tokens per device = 200" in log.read_text()
    first_record, second_record = CommandResult(0, log.read_text(), "").get_records("valid")
    assert float(second_record["valid_loss"]) < float(first_record["valid_loss"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size large", "paper, small"),
        ("--stage tables", "invalid choice"),
        ("--start head", "--start"),
        ("--jobs 0", "--jobs"),
        ("--jobs 2 --launcher srun", "cannot be combined"),
        ("--profile absent", "absent does not exist"),
        ("--ranks 3", "4000 tokens"),
        ("--data missing.tgz", "missing.tgz"),
        ("--data . --from .", "checkpoint.pt"),
        ("--train part", "directory of text"),
        ("--data . --train ../part", "directory itself"),
        ("-- --seed=2", "override"),
    ],
)
def test_iwslt14_recipe_rejects_invalid_options_before_writing_files(tmp_path, flags, message):
    run_bash(
        EXAMPLES / "iwslt14/run.sh", *flags.split(), cwd=tmp_path, UV_PROJECT_ENVIRONMENT="venv"
    ).assert_fails_with(message)
    assert not list(tmp_path.iterdir())
