"""Train a baseline, ITF and RRM with the same budget, decode the test set, and compare them."""

import argparse
import os
import re
import tempfile
from pathlib import Path

from divgen_fairseq.cli._arguments import parse_positive_int
from divgen_fairseq.errors import InputError
from synthetic_corpus import write_corpus
from workflow.naming import list_parallel_files
from workflow.settings import check_paths
from workflow.steps import Workflow

CRITERIA = {
    "baseline": "--criterion itf_cross_entropy --itf-lambda 0",
    "itf": "--criterion itf_cross_entropy --itf-lambda 0.4",
    "rrm": "--criterion rrm_cross_entropy --rrm-alpha 0.3",
}
DECODING_FLAGS = (
    "--task divgen_translation --beam 5 --max-len-a 2 --max-len-b 10 --post-process sentencepiece "
    "--max-tokens 4096"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="has train, valid and test .LANG[.gz] (default: a synthetic corpus)")
    parser.add_argument("--src", metavar="LANG", help="the source files' suffix, such as de")
    parser.add_argument("--tgt", metavar="LANG", help="the target files' suffix, such as en")
    parser.add_argument("--epochs", type=parse_positive_int, help="per system (default: 3, or 6 with --data)")
    parser.add_argument("--only", choices=("itf", "rrm"), help="train only this one and the baseline")
    parser.add_argument("--pairs", type=parse_positive_int, help="of the synthetic corpus (default: 6000)")
    parser.add_argument("--tokenize", default="13a", help="sacrebleu's tokenizer for scores (default: 13a)")
    parser.set_defaults(gigabytes_per_run=0)


def check_settings(settings: argparse.Namespace) -> list[str]:
    check_paths(settings, "data")
    if len({bool(settings.data), bool(settings.src), bool(settings.tgt)}) > 1:
        raise InputError("--data, --src and --tgt go together, as in --data corpus --src de --tgt en.")
    if settings.data and settings.pairs:
        raise InputError("--pairs sizes the synthetic corpus, so it cannot be combined with --data.")
    if settings.data and not list_parallel_files(settings.data, ["test"], settings.src):
        raise InputError(f"{settings.data}/test.{settings.src} is missing. --data needs a test split.")
    return []


def run_steps(workflow: Workflow, settings: argparse.Namespace) -> None:
    from divgen_fairseq.metrics import Settings, score

    score(["a"], ["a"], ["length"], settings=Settings(settings.tokenize))  # Rejects an invalid --tokenize.
    layers, width, vocab_size, lr, warmup, dropout, epochs = 3, 256, 8000, 0.0015, 400, 0.1, 6
    source, target = settings.src or "src", settings.tgt or "tgt"
    workflow.begin_stage("prepare", "sentencepiece and binary data")
    with tempfile.TemporaryDirectory(prefix="synthetic-") as synthetic_directory:
        if not settings.data:
            layers, width, vocab_size, lr, warmup, dropout, epochs = 2, 64, 400, 0.005, 100, 0, 3
            os.environ.setdefault("OMP_NUM_THREADS", "1")  # This model is too small for more threads.
            write_corpus(Path(synthetic_directory), settings.pairs or 6000)
        corpus = settings.data or synthetic_directory
        data = workflow.prepare(
            ["parallel", corpus, "--src", source, "--tgt", target, "--vocab-size", str(vocab_size)],
            input_files=list_parallel_files(corpus, ("train", "valid", "test"), source, target),
        )

    workflow.begin_stage("train", "each system, and its output on the test set")
    training_flags = f"""
        --arch rrm_transformer --share-all-embeddings --dropout {dropout}
        --encoder-layers {layers} --encoder-embed-dim {width} --encoder-ffn-embed-dim {2 * width}
        --decoder-layers {layers} --decoder-embed-dim {width} --decoder-ffn-embed-dim {2 * width}
        --encoder-attention-heads 4 --decoder-attention-heads 4
        --encoder-normalize-before --decoder-normalize-before
        --optimizer fused_adam --adam-betas '(0.9, 0.98)' --compute-dtype auto --label-smoothing 0.1
        --lr {lr} --lr-scheduler inverse_sqrt --warmup-updates {warmup} --max-tokens 1024
        --max-epoch {settings.epochs or epochs} --no-epoch-checkpoints --num-workers 0 --log-interval 200
        --distributed-world-size 1"""  # Each further GPU would make the updates larger and fewer.
    systems = {}
    for name in ("baseline", settings.only) if settings.only else CRITERIA:
        run = workflow.train(name, data, training_flags, CRITERIA[name])
        systems[name] = [workflow.generate(data, run / "checkpoint_best.pt", DECODING_FLAGS)]

    workflow.begin_stage("report", "the comparison on the test set")
    scoring_flags = f"--ref {data}/text/test.{target} --source {data}/subwords/test.{source} --metrics"
    scoring_flags += " bleu repeat dist-1 dist-2 length --tokenize"
    comparison = workflow.compare("comparison", systems, scoring_flags, [settings.tokenize])
    if not settings.data:
        print("\nThe corpus is synthetic: this shows that all works, not which method is better. Try --data.")
    print("Each system has one seed, and another seed may reverse a small difference.")
    print(re.sub(r"\n{3,}", "\n\n", comparison.split("\nDifferences")[0]))
