"""Time TransferTransfo against a `transformers` double-heads training loop and against its `generate`.

    divgen prepare personachat train.json --held-out valid.txt --pretrained distilbert/distilgpt2 --out DIR
    python -m benchmarks.transfertransfo DIR --dtype bf16

Both use the same weights, batches and precision, and run alternately. Run nothing else at the same time.
"""

import argparse
import logging
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import divgen_fairseq  # noqa: F401
from divgen_fairseq.layers.dialogue_prompt import SpecialTokenIds

TRAINING_FLAGS = (
    "--task divgen_dialogue --arch transfertransfo --criterion itf_cross_entropy --itf-lambda 0 "
    "--optimizer fused_adam --lr 6.25e-5 --clip-norm 1 --cpu"
)
RRM_FLAGS = "--criterion rrm_cross_entropy"
RESPONSE_LENGTH = 20
IGNORE_INDEX = -100


def build_model(data_directory: str, flags: str) -> tuple[Any, Any, Any]:
    """Return fairseq's config, task and model for `TRAINING_FLAGS` followed by `flags`."""
    argv = [data_directory, *f"{TRAINING_FLAGS} {flags}".split()]
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), argv))
    task = tasks.setup_task(cfg.task)
    return cfg, task, task.build_model(cfg.model)


def load_batches(task: Any, split: str, batch_size: int, batch_count: int) -> list[dict]:
    """Return `batch_count` batches, evenly spaced from the shortest prompts to the longest."""
    task.load_dataset(split)
    dataset = task.dataset(split)
    np.random.seed(1)
    indices = dataset.ordered_indices()
    starts = ((np.arange(batch_count) + 0.5) / batch_count * (len(indices) - batch_size)).astype(int)
    return [dataset.collater(indices[start : start + batch_size]) for start in starts]


def load_reference_model(model: Any, model_name: str, class_suffix: str) -> Any:
    """Load the `transformers` class that ends in `class_suffix`, with the token embeddings of `model`."""
    class_prefix = "GPT2" if model.decoder.layer_norm else "OpenAIGPT"
    reference = getattr(transformers, class_prefix + class_suffix).from_pretrained(model_name)
    reference.resize_token_embeddings(len(model.source_embedding_weight), mean_resizing=False)
    reference.get_input_embeddings().weight.data.copy_(model.source_embedding_weight.detach())
    return reference


def build_prompts(model: Any, sample: dict) -> list[Tensor]:
    """Return each example's unpadded prompt, followed by the response's speaker token."""
    special_ids = model.decoder.special_ids
    return [
        torch.cat([tokens[tokens != special_ids.pad], tokens.new_tensor([special_ids.self_speaker])])
        for tokens in model.encoder.build_prompt(**sample["net_input"]).tokens
    ]


def build_token_type_ids(tokens: Tensor, special_ids: SpecialTokenIds) -> Tensor:
    """Return the most recent speaker token at each position of `tokens` [length]."""
    speaker, token_type_ids = special_ids.self_speaker, []
    for token in tokens.tolist():
        speaker = token if token in (special_ids.self_speaker, special_ids.partner_speaker) else speaker
        token_type_ids.append(speaker)
    return torch.tensor(token_type_ids)


def build_double_heads_batch(model: Any, sample: dict) -> dict[str, Tensor]:
    """Append each candidate to a separate copy of its prompt, and pad to the batch's longest sequence."""
    special_ids, sequences, labels = model.decoder.special_ids, [], []
    for prompt, gold, distractors in zip(
        build_prompts(model, sample), sample["target"], sample["net_input"]["distractors"], strict=True
    ):
        for candidate_index, candidate in enumerate([gold, *distractors]):
            sequence = torch.cat([prompt, candidate[candidate != special_ids.pad]])
            is_ignored = (torch.arange(len(sequence)) < len(prompt)) | (candidate_index > 0)
            sequences.append(sequence)
            labels.append(sequence.masked_fill(is_ignored, IGNORE_INDEX))
    batch_size = len(sample["target"])

    def collate_candidates(rows: list[Tensor], padding_value: int) -> Tensor:
        return pad_sequence(rows, True, padding_value).unflatten(0, (batch_size, -1))

    token_type_ids = [build_token_type_ids(sequence, special_ids) for sequence in sequences]
    return {
        "input_ids": collate_candidates(sequences, special_ids.pad),
        "token_type_ids": collate_candidates(token_type_ids, special_ids.pad),
        "labels": collate_candidates(labels, IGNORE_INDEX),
        "mc_token_ids": torch.tensor([len(sequence) - 1 for sequence in sequences]).view(batch_size, -1),
        "mc_labels": torch.zeros(batch_size, dtype=torch.long),
    }


def measure_throughput(
    systems: dict[str, Callable[[int], object]], batch_count: int, batch_size: int
) -> dict[str, float]:
    """Return each system's examples per second. Each first warms up on the last and longest batch.

    Args:
        systems: For each name, a function that processes the batch with the given index.
        batch_count: Number of timed batches.
        batch_size: Number of examples per batch.
    """
    elapsed_seconds = dict.fromkeys(systems, 0.0)
    for batch_index in range(-1, batch_count):
        for name, run_batch in systems.items():
            start_time = time.perf_counter()
            run_batch(batch_index)
            if batch_index >= 0:
                elapsed_seconds[name] += time.perf_counter() - start_time
    return {name: batch_count * batch_size / seconds for name, seconds in elapsed_seconds.items()}


def time_training(args: argparse.Namespace) -> dict[str, float]:
    """Return the training throughput of `transformers`, and of the plugin with and without RRM."""
    trainers = {}
    for name, flags in {"plugin": "", "plugin with RRM": RRM_FLAGS}.items():
        cfg, task, model = build_model(args.data, f"{flags} --compute-dtype {args.dtype}")
        trainers[name] = Trainer(cfg, task, model, task.build_criterion(cfg.criterion))
    samples = load_batches(task, "train", args.turns, args.updates)
    reference_batches = [build_double_heads_batch(model, sample) for sample in samples]
    reference = load_reference_model(model, cfg.model.pretrained, "DoubleHeadsModel").train()
    optimizer = torch.optim.AdamW(reference.parameters(), 6.25e-5, weight_decay=0, fused=True)

    def train_reference(batch_index: int) -> None:
        with torch.autocast("cpu", torch.bfloat16) if args.dtype == "bf16" else nullcontext():
            output = reference(**reference_batches[batch_index])
        (2 * output.loss + output.mc_loss).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def train_plugin(trainer: Trainer, batch_index: int) -> None:
        trainer.train_step([samples[batch_index]])

    plugin_systems = {name: partial(train_plugin, trainer) for name, trainer in trainers.items()}
    return measure_throughput({"transformers": train_reference, **plugin_systems}, args.updates, args.turns)


def time_search(
    task: Any, model: Any, reference: Any, beam_size: int, batch_size: int, batch_count: int
) -> list:
    """Return one row of the decoding table. All responses have the same length, so the work is equal."""
    special_ids = model.decoder.special_ids
    samples = load_batches(task, "valid", batch_size, batch_count)
    search_args = argparse.Namespace(beam=beam_size, min_len=RESPONSE_LENGTH, max_len_b=RESPONSE_LENGTH)
    generator = task.build_generator([model], search_args)
    plugin_responses, reference_responses = [], []

    def decode_with_plugin(batch_index: int) -> None:
        for hypotheses in task.inference_step(generator, [model], samples[batch_index]):
            # `generate` stops at the maximum length, while fairseq also scores EOS and may reorder the beam.
            best = max(hypotheses, key=lambda hypothesis: hypothesis["positional_scores"][:-1].sum())
            plugin_responses.append(best["tokens"][:-1].tolist())

    def decode_with_reference(batch_index: int) -> None:
        prompts = build_prompts(model, samples[batch_index])
        input_ids = pad_sequence(prompts, True, special_ids.pad, "left")
        token_type_ids = [build_token_type_ids(prompt, special_ids) for prompt in prompts]
        sequences = reference.generate(
            input_ids,
            attention_mask=(input_ids != special_ids.pad).long(),
            token_type_ids=pad_sequence(token_type_ids, True, special_ids.pad, "left"),
            num_beams=beam_size,
            do_sample=False,
            min_new_tokens=RESPONSE_LENGTH,
            max_new_tokens=RESPONSE_LENGTH,
            pad_token_id=special_ids.pad,
            eos_token_id=special_ids.eos,
        )
        reference_responses.extend(sequences[:, input_ids.size(1) :].tolist())

    systems = {"transformers": decode_with_reference, "plugin": decode_with_plugin}
    throughput = measure_throughput(systems, batch_count, batch_size)
    response_pairs = zip(plugin_responses[batch_size:], reference_responses[batch_size:], strict=True)
    match_count = sum(actual == expected for actual, expected in response_pairs)  # without the warm-up batch
    ratio = throughput["plugin"] / throughput["transformers"]
    return [
        beam_size,
        batch_size,
        *throughput.values(),
        ratio,
        f"{match_count} of {batch_count * batch_size}",
    ]


def time_decoding(args: argparse.Namespace) -> list[list]:
    """Return one table row for each entry of `--searches`."""
    cfg, task, model = build_model(args.data, f"--compute-dtype {args.dtype}")
    reference = load_reference_model(model, cfg.model.pretrained, "LMHeadModel").eval()
    reference.to(torch.bfloat16 if args.dtype == "bf16" else torch.float32)
    model.prepare_for_inference_(cfg)
    return [time_search(task, model, reference, *map(int, search.split(","))) for search in args.searches]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="output directory of divgen prepare personachat")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--turns", type=int, default=8, help="examples per update, each with 4 candidates")
    parser.add_argument("--updates", type=int, default=3, help="number of timed updates; 0 skips training")
    parser.add_argument(
        "--searches", nargs="*", default=["4,16,2", "1,16,2", "4,1,3"], metavar="BEAM,BATCH_SIZE,BATCHES"
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    print(f"{args.dtype}, {torch.get_num_threads()} threads, transformers {transformers.__version__}")
    if args.updates:
        throughput = time_training(args)
        rows = [[name, rate, rate / throughput["transformers"]] for name, rate in throughput.items()]
        print(tabulate(rows, ["training", "turns/s", "ratio"], floatfmt=".2f"), flush=True)
    if args.searches:
        headers = ["beam", "batch size", "transformers, turns/s", "plugin", "ratio", "same responses"]
        print(tabulate(time_decoding(args), headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
