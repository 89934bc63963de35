import pytest
import torch

from divgen_fairseq.adapters.chat_model import ChatModel
from divgen_fairseq.adapters.checkpoints.io import load_checkpoint
from divgen_fairseq.errors import InputError
from tests.support.commands import PLUGIN
from tests.support.divgen import run_divgen

STORED = PLUGIN.parent / "tests/stored"
RECALL_CHECKPOINT = STORED / "recall/memn2n_lstm.pt"
PERSONA_CHECKPOINT = STORED / "gpt2/checkpoint.pt"
MAIN = "import sys; from divgen_fairseq.cli import main; sys.exit(main())"


def run_chat(commands, *arguments, **options):
    return commands.python(MAIN, "chat", *arguments, **options)


def test_chat_prints_only_responses_through_pipe(commands):
    lines = "x=3\ny=7\nx?\n\nyour persona: ignored\ny=5\nx=2\ny?\n"
    # The working directory is another model's dataset, which must not replace the checkpoint's vocabulary.
    result = run_chat(commands, RECALL_CHECKPOINT, "--beam 1", stdin=lines, cwd=STORED / "gpt2")
    assert result.stdout.splitlines() == ["ok ok", "ok ok", "3", "ok ok", "ok ok", "5"]
    assert result.stderr == "warning: ignoring 'your persona:' line: the model has no such input\n"


def test_chat_equals_fairseq_interactive_with_same_flags(commands):
    lines = "your persona: two dogs\ncats ?\nmusic\nyou\n\n__SILENCE__\ncats ?\nmusic\n"
    flags = (
        "--beam 1 --sampling --sampling-topk 3 --seed 5 --min-len 3 --max-len-b 6 --repeat-control 1 "
        "--persona 'a nurse|red cats' --history-turns 2"
    )
    expected = commands.run(
        "interactive", ". --task divgen_dialogue --path", PERSONA_CHECKPOINT, flags, stdin=lines
    ).get_column("D")
    result = run_chat(commands, PERSONA_CHECKPOINT, STORED / "gpt2", flags, stdin=lines)
    assert result.stdout.splitlines() == expected and len(set(expected)) == 6
    assert result.stderr == ""


def test_chat_draws_one_sample_unless_beam_is_given(commands):
    def sample_responses(beam_flags):
        flags = f"--sampling --max-len-b 6 {beam_flags}"
        return run_chat(commands, PERSONA_CHECKPOINT, flags, stdin="cats ?\nmusic\n").stdout

    assert sample_responses("") == sample_responses("--beam 1") != sample_responses("--beam 5")


@pytest.fixture
def run_at_terminal(monkeypatch):
    """Runs the command in this process. Each of `events` is a typed line, or the exception of a key."""

    def run_with_events(*events):
        remaining_events = iter(events)

        def read_line():
            event = next(remaining_events)
            if isinstance(event, str):
                return event
            raise event

        monkeypatch.setattr("sys.stdin.isatty", lambda: True)
        monkeypatch.setattr("builtins.input", read_line)
        monkeypatch.setattr("logging.basicConfig", lambda **_: None)  # keeps pytest's handlers
        return run_divgen("chat", RECALL_CHECKPOINT, "--beam 1 --cpu", check=False)

    return run_with_events


@pytest.mark.parametrize(("exception", "expected_code"), [(EOFError, 0), (KeyboardInterrupt, 130)])
def test_chat_ends_prompt_line_on_ctrl_d_and_ctrl_c(run_at_terminal, exception, expected_code):
    result = run_at_terminal("x=3", "y=7", "y?", exception)
    assert (result.returncode, result.stdout) == (expected_code, "ok ok\nok ok\n7\n")
    assert result.stderr == "An empty line starts a new dialogue. Ctrl-D exits.\n> > > > \n"


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--nbest=2"], "--nbest is not supported"),
        (["--task translation"], "--task is not supported"),
        (["missing"], "DATA missing is not a directory"),
    ],
)
def test_chat_rejects_bad_arguments_before_loading(arguments, expected_text):
    run_divgen("chat", RECALL_CHECKPOINT, *arguments, check=False).assert_fails_with(expected_text)


@pytest.mark.parametrize(
    ("checkpoint", "data", "flags", "expected_message"),
    [
        ("sentencepiece/checkpoint.pt", None, [], "checkpoint.pt is not a dialogue checkpoint"),
        ("fork.pt", "gpt2", [], "fork.pt is not a dialogue checkpoint"),
        ("missing.pt", None, [], "missing.pt: No such file"),
        ("recall/memn2n_lstm.pt", "gpt2", [], "dictionary"),
        ("recall/memn2n_lstm.pt", None, ["--bean", "2"], "unrecognized arguments: --bean 2"),
        ("recall/memn2n_lstm.pt", None, ["--persona", "a"], "--persona requires a model"),
    ],
)
def test_chat_model_rejects_bad_input(checkpoint, data, flags, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ChatModel(str(STORED / checkpoint), data and str(STORED / data), flags)


def test_chat_model_requires_data_when_checkpoint_has_no_vocabulary(tmp_path):
    checkpoint, path = load_checkpoint(PERSONA_CHECKPOINT), str(tmp_path / "checkpoint.pt")
    del checkpoint["task_state"]["divgen_vocabulary"]
    torch.save(checkpoint, path)
    with pytest.raises(InputError, match=r"contains no vocabulary.* as DATA"):
        ChatModel(path, None, [])
