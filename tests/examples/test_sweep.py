"""The orchestration that the sweeps share, through iwslt14/run.sh with stub commands."""

import fcntl
import json
import os
import shutil
import signal

import psutil
import pytest

from divgen_fairseq.datasets.translation.iwslt14 import STANDARD_PAIR_COUNTS
from tests.support.stub_command import parse_flags
from tests.support.stub_recipes import StubbedRecipes

# A command of each stage, and how to stop the recipe during it.
INTERRUPTIONS = [
    ("divgen prepare", os.kill, signal.SIGTERM),
    ("--itf-lambda 0", os.kill, signal.SIGTERM),
    ("--rrm-alpha 1", os.killpg, signal.SIGKILL),
    ("--rrm-distance euclidean", os.killpg, signal.SIGINT),
    ("--path euclidean", os.kill, signal.SIGTERM),
    ("--html against-control", os.kill, signal.SIGTERM),
]


@pytest.fixture
def recipes(tmp_path):
    return StubbedRecipes(tmp_path)


def count_planned_runs(recipes, flags=""):
    result = recipes.run(f"--dry-run {flags}")
    assert result.returncode == 0, result.output
    return int(result.stdout.split(" runs and ")[0].split()[-1])


@pytest.fixture(scope="module")
def interrupted_sweep(tmp_path_factory):
    """A finished sweep, its last result, and each interrupted run's result and surviving command."""
    recipes, interruptions = StubbedRecipes(tmp_path_factory.mktemp("sweep")), []
    recipes.write_preset(alphas=[1])
    for text, send_signal, signal_number in INTERRUPTIONS:
        with recipes.start(STUB_BLOCK=text) as process:
            (call,) = recipes.wait_for_calls(process, text)
            command_process = psutil.Process(call["pid"])
            send_signal(process.pid, signal_number)
            result = process.get_result()
        _, survivors = psutil.wait_procs([command_process], timeout=5)
        survivors = [survivor for survivor in survivors if survivor.status() != psutil.STATUS_ZOMBIE]
        interruptions.append((result, survivors))
    return recipes, recipes.run(), interruptions


def test_sweep_stops_its_commands_and_resumes_after_signal_in_each_stage(interrupted_sweep):
    recipes, final_result, interruptions = interrupted_sweep
    assert final_result.returncode == 0, final_result.output
    assert [result.returncode for result, _ in interruptions] == [143, 143, -9, 130, 143, 143]
    assert not any(survivors or "Traceback" in result.stderr for result, survivors in interruptions)
    command_lines = [" ".join(call["command"]) for call in recipes.list_calls()]
    repeated_lines = {line for line in command_lines if command_lines.count(line) > 1}
    assert len(repeated_lines) == len(INTERRUPTIONS) == len(command_lines) - len(set(command_lines))
    assert [call["is_resumed"] for call in recipes.list_calls("--itf-lambda 0")] == [False, True]


def test_sweep_decodes_in_fp32_and_reports_paper_alpha_if_it_is_no_candidate(interrupted_sweep):
    recipes, result, _ = interrupted_sweep
    row_names = list(json.loads(result.stdout.splitlines()[0])["metrics"]["bleu"]["systems"])
    assert row_names[:5] == ["baseline", "control", "rrm-1", "rrm-0.3", "euclidean"]
    assert recipes.list_calls("fairseq-generate") == recipes.list_calls("--compute-dtype fp32")


def test_sweep_retrains_only_what_a_change_affects(interrupted_sweep):
    recipes, tmp_path = interrupted_sweep[0], interrupted_sweep[0].directory
    (tmp_path / "text/notes.log").write_text("unrelated")
    shutil.copytree(tmp_path / "text", tmp_path / "moved")
    assert count_planned_runs(recipes, "--data moved -- --log-interval 5 --stop-time-hours=2") == 0
    assert count_planned_runs(recipes, "-- --max-update 1e5") == 5  # The estimate must accept any value.
    recipes.write_preset(alphas=[1, 0.2])
    assert count_planned_runs(recipes) == 1
    (tmp_path / "text/valid.en").write_text("changed")
    assert count_planned_runs(recipes) == 6


def test_sweep_shares_results_with_concurrent_run(recipes):
    recipes.run("--stage prepare")
    with recipes.start("--stage baseline", STUB_BLOCK="fairseq-train") as first_process:
        recipes.wait_for_calls(first_process, "fairseq-train")
        with recipes.start("--stage baseline") as second_process:
            second_process.wait_until(lambda result: "waiting for another run" in result.stderr)
            recipes.release_blocked_calls()
            results = [process.get_result() for process in (first_process, second_process)]
    assert [result.returncode for result in results] == [0, 0], results
    assert [call["command"][0] for call in recipes.list_calls("fairseq-")] == [
        "fairseq-train",
        "fairseq-generate",
    ]


def test_sweep_reports_killed_job(recipes):
    with recipes.start(STUB_BLOCK="fairseq-train") as process:
        (call,) = recipes.wait_for_calls(process, "fairseq-train")
        psutil.Process(call["pid"]).parent().kill()
        recipes.release_blocked_calls()
        process.get_result().assert_fails_with("was killed", "run again to resume")
    assert count_planned_runs(recipes) == 4


def test_sweep_gives_each_parallel_job_its_own_gpus(recipes):
    recipes.write_preset(needs_gpu=True)
    variables = {"STUB_GPU_COUNT": "4", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    recipes.run("--jobs 3 --ranks 2", **variables).assert_fails_with("--jobs times --ranks is 6", "4 GPUs")
    with recipes.start("--jobs 2 --ranks 2", STUB_BLOCK="--rrm-alpha", **variables) as process:
        calls = recipes.wait_for_calls(process, "--rrm-alpha", count=2)
    assert {call["devices"] for call in calls} == {"4,5", "6,7"}
    assert all(parse_flags(call["command"])["--max-tokens"] == ["2000"] for call in calls)


def test_sweep_fails_before_any_command_without_gpu_or_disk_space(recipes):
    recipes.write_preset(needs_gpu=True)
    recipes.run().assert_fails_with("torch finds 0", "--size small")
    recipes.write_preset(needs_gpu=True, gigabytes_per_run=10**6)
    recipes.run(STUB_GPU_COUNT="1").assert_fails_with("4 runs need 4000000 GB")
    recipes.run("--stage sweep").assert_fails_with("needs the results of --stage prepare")
    assert count_planned_runs(recipes) == 4 and not recipes.list_calls()
    assert recipes.run("--stage prepare").returncode == 0


def test_sweep_stops_after_first_baseline_if_bleu_is_below_paper(recipes, tmp_path):
    (tmp_path / "de-en.tgz").touch()
    recipes.write_preset(baseline_seeds=[1, 2])
    variables = {"STUB_PAIR_COUNTS": json.dumps(STANDARD_PAIR_COUNTS), "STUB_SCORES": '{"bleu": 34.6}'}
    recipes.run("--data de-en.tgz", **variables).assert_fails_with("34.60 test BLEU", "min_baseline_bleu")
    assert len(recipes.list_calls("fairseq-train")) == 1

    recipes.write_preset(baseline_seeds=[1, 2], min_baseline_bleu=34.6)
    result = recipes.run("--data de-en.tgz --stage baseline", STUB_FAIL="--seed 2")
    result.assert_fails_with("fairseq-train failed", "baseline-seed2", "train.log")
    assert "simulated failure" in result.stderr


def test_sweep_rescores_run_that_was_deleted_and_retrained(recipes, tmp_path):
    flags = "--out 'a {b} $c' --stage"
    recipes.run(flags + " prepare")
    assert "log: 10.00" in recipes.run(flags + " baseline", STUB_SCORES='{"bleu": 10}').stderr
    shutil.rmtree(*tmp_path.glob("a {b} $c/baseline-*"))
    result = recipes.run(flags + " baseline", STUB_SCORES='{"bleu": 20}', STUB_OUTPUT="retrained")
    assert "log: 20.00" in result.stderr


def test_sweep_reuses_runs_of_first_release_unless_timed_out(recipes, tmp_path):
    # The names and checkpoints that commit 3013a02 produces with the same stubs and settings.
    recipes.write_preset(averaged_epochs=10)
    files = {
        "data-6f1d395a/divgen.json": "{}",
        "baseline-seed1-8f138779/finished": "",
        "baseline-seed1-8f138779/checkpoint_last.pt": "2958073373",
        "baseline-seed1-8f138779/averaged-10.pt": "mean of 2958073373",
        "control-seed1-0b9b8d0e/finished": "",
        "control-seed1-0b9b8d0e/checkpoint_last.pt": "",
    }
    for name, text in files.items():
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text(text)
    assert count_planned_runs(recipes, "-- --log-interval 5") == 2
    result = recipes.run("--stage prepare")
    assert "reusing data-6f1d395a, from another version" in result.stderr and not recipes.list_calls()
    (tmp_path / "text/notes.log").write_text("That release hashed this file too.")
    assert count_planned_runs(recipes) == 2

    (tmp_path / "out/control-seed1-0b9b8d0e/train.log").write_text(
        "cumulative_training_time: 2.1 > stop_time_hours: 2"
    )
    assert count_planned_runs(recipes) == 3
    assert all((tmp_path / "out" / name).read_text() == text for name, text in files.items())


@pytest.mark.parametrize(
    ("short_command", "sweep_arguments", "different_flags"),
    [
        ("iwslt14/recipe.sh", "iwslt14", {"--token-table-from"}),
        ("dialogue/recipe.sh text", "dialogue --data text --size tiny.toml", {"--seed"}),
        (
            "personachat/recipe.sh text/train.en",
            "personachat --data text/train.en --held-out text/test.en",
            {"--save-interval-updates", "--max-update", "--total-num-update", "--seed"},
        ),
    ],
)
def test_short_recipe_runs_commands_of_sweep(
    recipes, plan_recipe, tmp_path, short_command, sweep_arguments, different_flags
):
    def get_flags(command):
        ignored_flags = {"", "--user-dir", "--save-dir", "--path", "--log-format", *different_flags}
        flags = {"--gen-subset": ["test"]} | parse_flags(command)
        return {flag: values for flag, values in flags.items() if flag not in ignored_flags}

    result = recipes.run_script(short_command, STUB_SCORES='{"bleu": 30}')
    assert result.returncode == 0, result.output
    assert ("rrm      bleu    30.000   published 35.71" in result.stdout) == ("iwslt14" in short_command)
    for path in tmp_path.glob("text/*.de"):
        path.unlink()
    (tmp_path / "tiny.toml").write_text(
        'base = "small"\nshared_percent = 0\nmmi_settings = ["--mmi-lambda 0.4 --mmi-steps 5"]'
    )
    if "personachat" in short_command:
        (tmp_path / "tiny.toml").write_text("alphas = [0.3]")
        sweep_arguments += " --size tiny.toml"
    expected = [get_flags(step.command) for step in plan_recipe(sweep_arguments)]
    calls = recipes.list_calls("fairseq-")
    assert len(calls) >= 4
    for call in calls:
        assert get_flags(call["command"]) in expected


def test_short_recipe_scores_no_unfinished_run_and_resumes(recipes, tmp_path):
    assert recipes.run_script("iwslt14/recipe.sh", STUB_FAIL="fairseq-train").returncode == 1
    result = recipes.run_script("iwslt14/recipe.sh", STUB_STOP_REASON="2.1 > stop_time_hours: 2")
    result.assert_fails_with("baseline1 stopped before its last update")
    with open(tmp_path / "iwslt14-recipe-out/.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        recipes.run_script("iwslt14/recipe.sh").assert_fails_with("another run is using")
    assert not recipes.list_calls("divgen average")

    recipes.run_script("iwslt14/recipe.sh", STUB_FAIL="--save-dir rrm1")
    assert [call["is_resumed"] for call in recipes.list_calls("fairseq-train")] == [False, True, True, False]
    assert len(recipes.list_calls("divgen prepare")) == len(recipes.list_calls("divgen score")) == 1
