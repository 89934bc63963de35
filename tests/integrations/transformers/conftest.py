import pytest
import torch

from divgen_fairseq.tokenization.pretrained import import_transformers

SYMBOLS = ["<pad>", "</s>", "<unk>", "▁a", "▁b", "▁c", "▁d", "▁A", "▁translate", ":", "x", "y"]


@pytest.fixture(scope="session")
def transformers():
    with import_transformers("t5") as module:
        return module


@pytest.fixture(scope="session")
def tokenizer(transformers):
    return transformers.T5Tokenizer(vocab=[(symbol, -1.0) for symbol in SYMBOLS], extra_ids=0)


@pytest.fixture
def model(transformers):
    """A random T5 model, which loops, and has more logits than the tokenizer has tokens."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(SYMBOLS) + 2, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.generation_config.update(max_new_tokens=12, suppress_tokens=[0, *range(9, 14)])
    return model


@pytest.fixture
def inputs(tokenizer):
    return tokenizer(
        ["translate: a bx c", "translate: d", "translate: c c ay b d"], padding=True, return_tensors="pt"
    )
