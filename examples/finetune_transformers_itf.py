"""Fine-tune a decoder-only transformers model with the ITF loss, on a text file with one example per line.

example:
  python examples/finetune_transformers_itf.py distilbert/distilgpt2 responses.txt --out distilgpt2-itf
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from divgen_fairseq.errors import InputError, format_os_error
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.integrations.transformers import ITFTrainerMixin, build_itf_loss

MAX_LENGTH = 128


class ITFTrainer(ITFTrainerMixin, Trainer):
    """A `Trainer` that divides the loss by the summed ITF weights of each update."""


def finetune_model(args: argparse.Namespace) -> None:
    """Train the model that `args` specifies, and save it with its tokenizer in `args.out`."""
    if args.out.exists() and any(args.out.iterdir()):
        raise InputError(f"--out {args.out} is not empty. Choose another directory.")
    if min(args.steps, args.batch_size, args.accumulation_steps) < 1:
        raise InputError("--steps, --batch-size and --accumulation-steps must be at least 1.")
    lines = [line for line in read_lines(args.text) if line.strip()]
    if not lines:
        raise InputError(f"{args.text} is empty. Pass a file with one example per line.")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    # The start token makes the first word a target, and EOS teaches the model to stop.
    start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    sequences = [
        [start_id, *token_ids, tokenizer.eos_token_id][:MAX_LENGTH]
        for token_ids in tokenizer(lines, add_special_tokens=False)["input_ids"]
    ]
    trainer = ITFTrainer(
        model,
        TrainingArguments(
            str(args.out),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            gradient_accumulation_steps=args.accumulation_steps,
            learning_rate=args.lr,
            logging_steps=max(args.steps // 20, 1),
            save_strategy="no",
            dataloader_pin_memory=torch.cuda.is_available(),
        ),
        train_dataset=[{"input_ids": sequence, "labels": sequence} for sequence in sequences],
        # This collator pads labels with -100. The language modeling one would also mask EOS, the pad token.
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        processing_class=tokenizer,
        compute_loss_func=build_itf_loss(model, sequences, args.itf_lambda),
    )
    trainer.train()
    trainer.save_model()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL", help="a hub name or a directory")
    parser.add_argument("text", metavar="FILE", help=f"the examples, each truncated to {MAX_LENGTH} tokens")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new output directory")
    parser.add_argument("--itf-lambda", type=float, default=0.4, help="the exponent (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=200, help="updates (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=8, help="lines per batch (default: %(default)s)")
    parser.add_argument(
        "--accumulation-steps", type=int, default=4, help="batches per update (default: %(default)s)"
    )
    parser.add_argument("--lr", type=float, default=5e-5, help="the learning rate (default: %(default)s)")
    try:
        finetune_model(parser.parse_args())
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {format_os_error(error)}")


if __name__ == "__main__":
    main()
