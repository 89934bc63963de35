import runpy
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.divgen import write_lines
from tests.support.manual import ROOT
from tests.support.pretrained import write_model


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs the script in this process, because importing `Trainer` takes seconds."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model", "gpt2")
    write_lines(tmp_path / "train.txt", ["i like red cats", "", "i like red cats"])

    def run_script(arguments):
        monkeypatch.setattr(sys, "argv", ["example", *arguments.split()])
        runpy.run_path(str(ROOT / "examples/finetune_transformers_itf.py"), run_name="__main__")

    return run_script


def test_example_saves_model_that_generates_training_line(run_example):
    run_example("model train.txt --out output --steps 40 --batch-size 1 --accumulation-steps 2 --lr 0.05")
    model, tokenizer = AutoModelForCausalLM.from_pretrained("output"), AutoTokenizer.from_pretrained("output")
    (token_ids,) = model.generate(torch.tensor([[tokenizer.bos_token_id]]), max_new_tokens=20)
    assert tokenizer.decode(token_ids[1:]) == "i like red cats" + tokenizer.eos_token


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("model train.txt --out model", "--out model is not empty"),
        ("model missing.txt --out output", "missing.txt: No such file"),
        ("model train.txt --out output --steps 0", "must be at least 1"),
    ],
)
def test_example_exits_with_message_on_bad_input(run_example, arguments, expected_message):
    with pytest.raises(SystemExit, match=expected_message):
        run_example(arguments)
