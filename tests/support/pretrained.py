"""Tiny random models in the directory format of `transformers`, and dialogues in their vocabulary."""

import json
import random

import torch
from omegaconf import OmegaConf

from divgen_fairseq.tokenization.pretrained import import_transformers
from tests.support.divgen import run_divgen

TEXT = "i you like have two red cats dogs music hiking do what is my favourite i'm a nurse nurse. . ? ,"
WORDS = TEXT.split()
MAX_POSITIONS = 64


def write_model(directory, model_type, **config_overrides):
    """Save a model and a tokenizer that splits some of `WORDS` into several tokens.

    Args:
        directory: The output directory, which is returned.
        model_type: "gpt2" or "openai-gpt".
        **config_overrides: Attributes of the model's `transformers` config.
    """
    with import_transformers(model_type) as transformers:
        pass  # the same import procedure as in the plugin

    is_gpt2 = model_type == "gpt2"
    empty_tokenizer = transformers.GPT2Tokenizer() if is_gpt2 else transformers.OpenAIGPTTokenizer()
    vocab_size = 290 if is_gpt2 else 64
    tokenizer = empty_tokenizer.train_new_from_iterator([" " + TEXT], vocab_size, show_progress=False)
    tokenizer.save_pretrained(directory)
    values = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": MAX_POSITIONS, "initializer_range": 0.3}
    if is_gpt2:
        values |= {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), **(values | config_overrides)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # biases of 0 and layer norm weights of 1 would hide bugs
            if parameter.dim() == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return directory


def write_dialogues(path, dialogue_count, seed):
    """Write XPersona's JSON with three exchanges per dialogue. The file's first context is `__SILENCE__`."""
    rng = random.Random(seed)

    def sample_sentence():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    dialogues = [
        {
            "persona": [sample_sentence() for _ in range(2)],
            "dialogue": [
                [sample_sentence() if dialogue_index or turn_index else "__SILENCE__", sample_sentence()]
                for turn_index in range(3)
            ],
        }
        for dialogue_index in range(dialogue_count)
    ]
    path.write_text(json.dumps(dialogues))
    return path


def prepare_personachat_data(directory, model_type):
    """Write a model to `directory / "model"`, and return a dataset that is prepared with its tokenizer."""
    train_path, valid_path = (write_dialogues(directory / f"{name}.json", 8, name) for name in ("a", "b"))
    model_directory = write_model(directory / "model", model_type)
    flags = ("--valid-size 4 --distractors 3 --keep-leaks --pretrained", model_directory)
    run_divgen(
        "prepare personachat", train_path, "--held-out", valid_path, *flags, "--out", directory / "data"
    )
    return directory / "data"


def save_checkpoint(setup, path):
    """Save the result of `build_training_setup` in the trainer's checkpoint format."""
    checkpoint = {
        "cfg": OmegaConf.to_container(setup.cfg, resolve=True, enum_to_str=True),
        "model": setup.model.state_dict(),
        "optimizer_history": [
            {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}, "num_updates": 0}
        ],
        "extra_state": {"train_iterator": {"epoch": 1}},
    }
    torch.save(checkpoint, path)
