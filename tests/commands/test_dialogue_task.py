import shutil
from pathlib import Path

import pytest

from tests.support import models
from tests.support.dialogues import prepare_toy_dialogues, read_examples
from tests.support.divgen import compute_scores, run_divgen, write_lines

TASK = "--task divgen_dialogue"


@pytest.fixture(scope="module")
def dialogue_run(commands, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dialogue")
    data = prepare_toy_dialogues(directory)
    result = commands.train(
        *(
            data,
            directory,
            TASK,
            f"--arch memn2n_lstm {models.TINY_LSTM}",
            models.ITF,
            "--lr 0.03 --max-update 40",
        ),
        """--eval-metrics dist-1,length --eval-bleu-args '{"beam": 1, "max_len_b": 6}' --repeat-control 1""",
    )
    assert float(result.get_records("valid")[-1]["valid_length"]) > 0
    return data, directory / "checkpoint_last.pt"


def run_chat(commands, checkpoint, lines, *flags, **options):
    flags = ("--path", checkpoint, TASK, "--cpu --beam 2 --max-len-b 6", *flags)
    return commands.run("interactive", ".", *flags, stdin="\n".join(lines) + "\n", **options)


def test_generate_prints_detokenized_text_aligned_with_dataset(commands, dialogue_run, tmp_path):
    data, checkpoint = dialogue_run
    flags = "--mmi-lambda 0.2 --repeat-suppressor 1 --no-repeat-words dialogue"
    result = commands.generate(data, checkpoint, TASK, flags)
    assert result.get_column("S") == (data / "text/test.context").read_text().splitlines()
    assert result.get_column("T") == (data / "text/test.response").read_text().splitlines()
    assert f"reflen={len(' '.join(result.get_column('T')).split())})" in result.stdout  # words, not subwords
    log = write_lines(tmp_path / "log", [result.stdout])
    assert compute_scores(log, "--dialogues", data, "--metrics repeat-sentence-1") == {"repeat-sentence-1": 0}


def test_interactive_keeps_history_at_any_buffer_size_without_data(commands, dialogue_run, tmp_path):
    copied = shutil.copy(dialogue_run[1], tmp_path)
    run_divgen("average", tmp_path / copied, "--out", tmp_path / "averaged.pt")
    lines = [
        "My pet is 🐈",
        "which pet was it",
        "",
        "which pet was it",
        "",
        "my pet is 🐈",
        "which pet was it",
    ]
    unbuffered = run_chat(commands, tmp_path / "averaged.pt", lines, "--post-process sentencepiece")
    assert unbuffered.get_column("S") == [line.lower() for line in lines if line]
    _, with_history, without_history, _, repeated = unbuffered.get_column("P")
    assert with_history == repeated != without_history
    buffered = run_chat(commands, dialogue_run[1], lines, "--buffer-size 5 --batch-size 4")
    assert buffered.get_column("D") == unbuffered.get_column("D")


def test_top_k_sampling_depends_on_seed(commands, dialogue_run):
    flags, lines = "--sampling --sampling-topk 20 --beam 1 --repeat-control 1 --seed", ["my pet is cat"] * 6
    first, repeated, other = (
        run_chat(commands, dialogue_run[1], lines, flags, seed).get_column("D") for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_interactive_reports_fairseq_flag_error_without_traceback(commands, dialogue_run):
    run_chat(commands, dialogue_run[1], ["hi"], "--sampling", check=False).assert_fails_with("--nbest")


def test_from_pretrained_uses_stored_dialogue_task(commands, dialogue_run):
    code = (
        "import sys, divgen_fairseq; from fairseq.models import BaseFairseqModel as Model;"
        "hub = Model.from_pretrained(sys.argv[1], 'checkpoint_last.pt').eval();"
        "print(hub.decode(hub.encode('my pet is 猫')), len(hub.translate(['a', 'b c'], max_len_b=4)))"
    )
    assert commands.python(code, dialogue_run[1].parent).stdout.splitlines()[-1] == "my pet is 猫 2"


def test_stored_dialogue_data_and_checkpoint_load(commands):
    stored = Path(__file__).parents[1] / "stored" / "dialogue"
    assert vars(read_examples(stored, "train")[1]) == {
        "context": "and you",
        "response": "i bake",
        "history": ["hi", "hello"],
        "persona": ["i am a baker."],
        "distractors": ["no", "yes"],
    }
    assert (
        run_chat(commands, stored / "checkpoint.pt", ["Hi", "and you"], "--max-len-b 9").get_column("D")[1]
        == "i bake"
    )
