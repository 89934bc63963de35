"""`build_itf_loss` in real `Trainer` updates, against the ITF equation on the whole batch."""

import copy
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from divgen_fairseq.errors import InputError
from divgen_fairseq.integrations.transformers import ITFTrainerMixin, build_itf_loss
from divgen_fairseq.losses import cross_entropy

VOCAB_SIZE, EXPONENT = 24, 0.7
SHARED_CONFIG = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SEQ2SEQ_CONFIG = {"d_model": 8, "decoder_start_token_id": 2, "dropout": 0.0}
for side in ("encoder", "decoder"):
    SEQ2SEQ_CONFIG |= {f"{side}_{name}": 1 for name in ("layers", "attention_heads")}
    SEQ2SEQ_CONFIG |= {f"{side}_ffn_dim": 8, f"{side}_layerdrop": 0.0}
# Trainer recognizes llama as causal, but not gpt2. Given no decoder input, t5 fails and bart shifts its
# source. m2m_100 has no prepare_decoder_input_ids_from_labels.
MODEL_CONFIGS = {
    "gpt2": {
        "n_embd": 8,
        "n_layer": 1,
        "n_head": 1,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    },
    "llama": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "t5": {"d_model": 8, "d_ff": 8, "num_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    "bart": SEQ2SEQ_CONFIG,
    "m2m_100": {**SEQ2SEQ_CONFIG, "attention_dropout": 0.0},
}


class ITFTrainer(ITFTrainerMixin, transformers.Trainer):
    pass


class ITFSeq2SeqTrainer(ITFTrainerMixin, transformers.Seq2SeqTrainer):
    pass


def build_model(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SHARED_CONFIG, **MODEL_CONFIGS[model_type])
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_examples(model):
    """Return 8 examples that differ in length and token frequency. Half have a masked prompt, if causal."""
    generator, examples = torch.Generator().manual_seed(0), []
    for index in range(8):
        input_ids = torch.randint(3, 5 + 2 * index, (4 + index,), generator=generator)
        labels = input_ids.flip(0) if model.config.is_encoder_decoder else input_ids.clone()
        if not model.config.is_encoder_decoder and index % 2:
            labels[:3] = -100
        examples.append({"input_ids": input_ids, "labels": labels})
    return examples


def collate_examples(examples):
    input_ids = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    labels = pad_sequence([example["labels"] for example in examples], batch_first=True, padding_value=-100)
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), "labels": labels}


def compute_expected_update(model):
    """Return the equation's loss on all examples, and the parameters after one SGD step of size 1."""
    model = copy.deepcopy(model)
    batch = collate_examples(build_examples(model))
    logits, targets = model(**batch).logits, batch["labels"]
    if not model.config.is_encoder_decoder:
        logits, targets = logits[:, :-1], targets[:, 1:]
    weights = torch.bincount(targets[targets != -100], minlength=VOCAB_SIZE).clamp(min=1) ** -EXPONENT
    loss = F.cross_entropy(logits.transpose(1, 2), targets, weight=weights)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss.item(), parameters_to_vector(model.parameters())


def build_trainer(trainer_class, model, output_directory, batch_size, accumulation_steps, **overrides):
    examples = build_examples(model)
    args = transformers.Seq2SeqTrainingArguments(
        str(output_directory),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation_steps,
        **{"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, **overrides},
        logging_steps=1,  # or training_loss is not averaged across ranks
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    loss = build_itf_loss(model, (example["labels"] for example in examples), EXPONENT)
    return trainer_class(model, args, collate_examples, examples, examples, compute_loss_func=loss)


def assert_update_equals_equation(trainer):
    expected_loss, expected_parameters = compute_expected_update(trainer.model)
    assert trainer.train().training_loss == pytest.approx(expected_loss, rel=1e-5)
    torch.testing.assert_close(parameters_to_vector(trainer.model.parameters()), expected_parameters)


@pytest.mark.parametrize("model_type", MODEL_CONFIGS)
@pytest.mark.parametrize(("batch_size", "accumulation_steps"), [(8, 1), (2, 4)])
def test_mixin_update_equals_equation_under_accumulation(
    tmp_path, model_type, batch_size, accumulation_steps
):
    model = build_model(model_type)
    trainer_class = ITFSeq2SeqTrainer if model.config.is_encoder_decoder else ITFTrainer
    trainer = build_trainer(trainer_class, model, tmp_path, batch_size, accumulation_steps)
    # Scaled weights show that the divisor is their sum: at a mean of 1, it would equal the token count.
    trainer.compute_loss_func.class_weights.mul_(3)
    assert_update_equals_equation(trainer)


def test_mixin_update_equals_equation_when_epoch_ends_early(tmp_path):
    assert_update_equals_equation(build_trainer(ITFTrainer, build_model("gpt2"), tmp_path, 3, 4))


def test_mixin_evaluation_loss_equals_equation(tmp_path):
    trainer = build_trainer(ITFTrainer, build_model("t5"), tmp_path, 8, 1)
    trainer.compute_loss_func.class_weights.mul_(3)
    expected_loss, _ = compute_expected_update(trainer.model)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.parametrize(("batch_size", "accumulation_steps"), [(8, 1), (2, 4)])
def test_stock_trainer_update_equals_equation_when_it_covers_all_data(
    tmp_path, batch_size, accumulation_steps
):
    model = build_model("llama")
    assert_update_equals_equation(
        build_trainer(transformers.Trainer, model, tmp_path, batch_size, accumulation_steps)
    )


def test_stock_trainer_error_names_remedy_without_decoder_input(tmp_path):
    model = build_model("bart")
    trainer = build_trainer(transformers.Trainer, model, tmp_path, 8, 1)
    trainer.train_dataset = [{"input_ids": torch.tensor([3, 4, 5]), "labels": torch.tensor([3, 4])}]
    with pytest.raises(InputError, match=r"\[1, 2\] do not match logits \[1, 3, 24\].*ITFTrainerMixin"):
        trainer.train()


def test_mixin_leaves_parameters_unchanged_without_targets(tmp_path):
    trainer = build_trainer(ITFTrainer, build_model("gpt2"), tmp_path, 8, 1)
    trainer.train_dataset = [{"input_ids": torch.tensor([3, 4]), "labels": torch.tensor([3, -100])}]
    expected_parameters = parameters_to_vector(trainer.model.parameters())
    assert trainer.train().training_loss == 0
    assert torch.equal(parameters_to_vector(trainer.model.parameters()), expected_parameters)


def test_mixin_rejects_ignored_settings(tmp_path):
    model = build_model("gpt2")
    with pytest.raises(InputError, match="as label_smoothing to build_itf_loss"):
        build_trainer(ITFTrainer, model, tmp_path, 8, 1, label_smoothing_factor=0.1)
    with pytest.raises(InputError, match="requires compute_loss_func"):
        ITFTrainer(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True))


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_loss_equals_model_loss_at_exponent_zero(model_type):
    model = build_model(model_type)
    batch = collate_examples(build_examples(model))
    outputs = model(**batch)
    torch.testing.assert_close(
        build_itf_loss(model, batch["labels"], 0)(outputs, batch["labels"]), outputs.loss
    )


def test_loss_applies_label_smoothing():
    logits, labels = torch.randn(1, 3, VOCAB_SIZE), torch.tensor([[3, 4, -100]])
    loss = build_itf_loss(build_model("t5"), labels, label_smoothing=0.1)({"logits": logits}, labels)
    # torch spreads the mass over all classes, and fairseq over the non-target classes.
    expected = F.cross_entropy(logits[0], labels[0], label_smoothing=0.1 * VOCAB_SIZE / (VOCAB_SIZE - 1))
    torch.testing.assert_close(loss, expected)


@pytest.fixture(scope="module")
def causal_model():
    return build_model("gpt2")


@given(st.lists(st.lists(st.sampled_from([-100, 0, 1, 2, VOCAB_SIZE - 1]), max_size=6), max_size=5))
def test_weights_count_only_causal_targets(causal_model, labels):
    labels = [*labels, [5, 6]]
    counts = Counter(label for row in labels for label in row[1:])
    expected = torch.tensor([max(counts[token_id], 1) ** -0.4 for token_id in range(VOCAB_SIZE)])
    weights = build_itf_loss(causal_model, labels).class_weights
    torch.testing.assert_close(weights / weights[5], expected)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"labels": [[3, 4], [3, 24]]}, r"labels\[1\] contains 24"),
        ({"labels": [[3, -1]]}, r"labels\[0\] contains -1"),
        ({"labels": ["text"]}, r"labels\[0\] is not a sequence of token ids"),
        ({"labels": [{"labels": [3, 4]}]}, r"labels\[0\] is not a sequence of token ids"),
        ({"labels": [3, 4]}, r"labels\[0\] is not a sequence of token ids"),
        ({"labels": [[3, -100]]}, "no targets"),
        ({"exponent": float("nan")}, "exponent must be"),
        ({"label_smoothing": 1}, "label_smoothing must be"),
    ],
)
def test_build_itf_loss_rejects_invalid_argument(causal_model, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_itf_loss(causal_model, **{"labels": [[3, 4]], **arguments})


def test_build_itf_loss_rejects_model_without_head(causal_model):
    with pytest.raises(InputError, match="GPT2Model, which does not generate"):
        build_itf_loss(causal_model.transformer, [[3, 4]])


def test_cross_entropy_equals_t5_loss_only_with_output_layer_input():
    model = build_model("t5")
    batch = collate_examples(build_examples(model))
    outputs = model(**batch, output_hidden_states=True)

    def compute_mean_loss(states, weight):
        result = cross_entropy(states, weight, None, batch["labels"], pad=-100)
        return (result.loss / result.weight).item()

    states, expected = outputs.decoder_hidden_states[-1], pytest.approx(outputs.loss.item(), rel=1e-5)
    assert compute_mean_loss(outputs.logits, None) == expected
    assert compute_mean_loss(states * model.config.d_model**-0.5, model.lm_head.weight) == expected
    assert compute_mean_loss(states, model.lm_head.weight) != expected


def run_rank(rank, directory):
    """Check one update on rank `rank` of two, which synchronize through a file in `directory`."""
    torch.distributed.init_process_group("gloo", f"file://{directory}/ranks", rank=rank, world_size=2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    trainer = build_trainer(ITFTrainer, build_model("gpt2"), directory, 2, 2)
    assert trainer.args.world_size == 2
    trainer.compute_loss_func.class_weights.mul_(3)
    assert_update_equals_equation(trainer)


def test_mixin_update_equals_equation_on_two_ranks(commands, tmp_path):
    # The ranks fork from a process that has imported Trainer, which takes seconds.
    code = (
        "import runpy, sys, torch; run_rank = runpy.run_path(sys.argv[1])['run_rank']; "
        "torch.multiprocessing.start_processes(run_rank, sys.argv[2:], 2, start_method='fork')"
    )
    commands.python(code, Path(__file__), tmp_path)
