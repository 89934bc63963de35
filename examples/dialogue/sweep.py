"""The ITF poster's experiment on your dialogues: Seq2Seq, attention, MemN2N, MMI-antiLM and ITF."""

import argparse
import os
import shlex
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

from divgen_fairseq.cli._arguments import parse_positive_int
from divgen_fairseq.errors import InputError
from workflow.naming import build_name
from workflow.selection import select_candidate
from workflow.settings import add_sweep_arguments, check_paths, check_sweep_settings, make_absolute
from workflow.steps import Workflow

# Greedy and with the repetition suppressor, as in the poster.
DECODING_FLAGS = """--task divgen_dialogue --beam 1 --repeat-suppressor 1 --max-len-b 60 --max-tokens 8000
    --seed 1"""


class System(NamedTuple):
    """A model and its decoding flags."""

    itf_lambda: float = 0
    flags: str = ""
    arch: str = "residual_lstm"

    def __str__(self) -> str:
        return f"lambda {self.itf_lambda} {self.flags}".strip()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="a file or directory that `divgen prepare dialogue` reads")
    parser.add_argument("--prepare", type=shlex.split, default=[], help="more flags for that command")
    parser.add_argument("--updates", type=parse_positive_int, help="per system (default: the preset's)")
    parser.add_argument("--rows", choices=("all", "seq2seq"), help="seq2seq omits attention and MemN2N")
    parser.add_argument("--tokenize", default="13a", help="for scores (default: 13a; Japanese: ja-mecab)")
    add_sweep_arguments(parser)


def check_settings(settings: argparse.Namespace) -> list[str]:
    check_sweep_settings(settings, "tokens_per_update", "updates", "--arch" * (settings.rows != "seq2seq"))
    if settings.shared_percent >= 100:  # fairseq reads the remainder, --max-update 0, as no limit.
        raise InputError(f"--size {settings.size}: shared_percent must be below 100.")
    if not settings.data:
        raise InputError("--data is missing: name a file or directory of dialogues. See --help.")
    check_paths(settings, "data")
    settings.prepare = [make_absolute(word) if os.path.isfile(word) else word for word in settings.prepare]
    return ["workflow", "ja"] if settings.tokenize == "ja-mecab" else ["workflow"]


def prepare_data(workflow: Workflow, settings: argparse.Namespace) -> Path:
    """Return the dataset, after checking that it has held-out pairs and that `--tokenize` suits them."""
    from divgen_fairseq.cli import build_parser
    from divgen_fairseq.datasets.dialogue.readers.discovery import HELD_OUT, group_files_by_split

    words = ["dialogue", settings.data, "--lowercase", "--vocab-size", str(settings.vocab_size)]
    args = build_parser("prepare").parse_args(["prepare", *words, *settings.prepare, "--out", "unused"])
    flag_values = {"valid": args.valid, "test": args.test, HELD_OUT: args.held_out}
    explicit_files = {split: paths for split, paths in flag_values.items() if paths}
    splits = group_files_by_split(args.input, explicit_files, needs_training=True)
    data = workflow.prepare(words, settings.prepare, input_files=list(chain(*splits.values())))
    responses = [data / "text/valid.response", data / "text/test.response"]
    if data.exists() and not all(path.exists() and path.stat().st_size for path in responses):
        raise InputError("--data gives no test or no validation pairs. Try --prepare '--test-size 1000'.")
    workflow.score(responses[0], "length", "--lowercase --tokenize", [settings.tokenize])
    return data


def train_system(workflow: Workflow, settings: argparse.Namespace, data: Path, system: System) -> Path:
    """Return the checkpoint of `system`. Every lambda, 0 included, continues from the shared updates."""
    shared_count = settings.updates * settings.shared_percent // 100
    update_count, start_flags = settings.updates - shared_count, ""
    flags = f"""
        --arch {system.arch} --task divgen_dialogue {settings.model} --criterion itf_cross_entropy
        --compute-dtype auto --optimizer fused_adam --adam-betas '(0.9, 0.98)' --clip-norm 1
        --no-epoch-checkpoints --distributed-world-size {settings.ranks}
        --max-tokens {settings.tokens_per_update // settings.ranks} --itf-lambda"""
    if shared_count:
        schedule = f"--lr-scheduler fixed --warmup-updates {shared_count // 20} --max-update {shared_count}"
        start = workflow.train(f"{system.arch}-start", data, f"{flags} 0 {schedule}")
        start_flags = f"--finetune-from-model {start}/checkpoint_last.pt"
    flags += f""" {system.itf_lambda} {start_flags} --lr-scheduler polynomial_decay
        --warmup-updates {update_count // 20} --total-num-update {update_count} --max-update {update_count}"""
    return workflow.train(f"{system.arch}-lambda{system.itf_lambda}", data, flags) / "checkpoint_last.pt"


def run_steps(workflow: Workflow, settings: argparse.Namespace) -> None:
    def decode(split: str, system: System) -> Path:
        checkpoint = train_system(workflow, settings, data, system)
        return workflow.generate(data, checkpoint, f"--gen-subset {split}", DECODING_FLAGS, system.flags)

    workflow.begin_stage("prepare", "pairs, subwords and binary data")
    data = prepare_data(workflow, settings)
    flags = f"--lowercase --ref {data}/text/valid.response --tokenize {shlex.quote(settings.tokenize)}"

    workflow.begin_stage("baseline", "Seq2Seq with plain cross-entropy")
    baseline_log = decode("valid", System())
    workflow.score(baseline_log, "bleu-2", flags)

    workflow.begin_stage("sweep", "each method's strength, on the validation set")
    candidates = {
        "ITF": [System(value) for value in settings.itf_lambdas],
        "MMI": [System(0, mmi_flags) for mmi_flags in settings.mmi_settings],
        "top-k": [System(0, f"--sampling --sampling-topk {value}") for value in settings.top_ks],
        "combined": [System(*values) for values in product(settings.combined_lambdas, settings.combinations)],
    }
    sweeps = {name: {system: decode("valid", system) for system in candidates[name]} for name in candidates}
    train_system(workflow, settings, data, System(0.4))
    rows, flags = {"Seq2Seq": System()}, f"{flags} --metrics bleu-2 dist-1 length"
    for name in ("ITF", "ITF for BLEU", "ITF 0.4", "MMI", "MMI for BLEU", "top-k", "combined"):
        objective = {"bleu-2" if name.endswith("BLEU") else "dist-1": "max"}
        if name == "ITF 0.4":
            rows[name] = System(0.4)
        elif logs := sweeps[name.split()[0]]:
            rows[name] = select_candidate(
                workflow, logs, objective, flags, baseline_log, "bleu-2=0.01"
            ).system

    workflow.begin_stage("train", "the poster's other models")
    if settings.rows != "seq2seq":
        for name, arch in (("attention", "residual_lstm_attention"), ("MemN2N", "memn2n_lstm")):
            rows[name] = System(arch=arch)
            train_system(workflow, settings, data, rows[name])

    workflow.begin_stage("decode", "the test set, once for each row")
    test_runs = {name: (f"{system.arch}, {system}", decode("test", system)) for name, system in rows.items()}

    workflow.begin_stage("report", "scores, claims, the sweeps and sample responses")
    from dialogue.report import write_report

    sweeps = {"Seq2Seq": {System(): baseline_log}} | sweeps
    valid_logs = {name: {str(key): log for key, log in logs.items()} for name, logs in sweeps.items() if logs}
    page = Path(build_name("report", [str([test_runs, valid_logs]), settings.tokenize]) + ".html")
    write_report(data, test_runs, valid_logs, settings.tokenize, page)
    workflow.log(f"   with the plot and more responses: {page.absolute()}")
