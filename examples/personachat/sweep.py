"""The RRM paper's Tables 4 to 7 on PERSONA-CHAT, with other methods against repetition."""

import argparse
import math
import os
from functools import partial
from itertools import product
from pathlib import Path

from divgen_fairseq.errors import InputError
from personachat import tables
from workflow.naming import list_files
from workflow.selection import score_systems, select_candidate
from workflow.settings import add_sweep_arguments, check_paths, check_sweep_settings, make_absolute
from workflow.steps import Workflow

BASELINE = "baseline"  # Every other model is named rrm-SOURCE-ALPHA.
SEARCH_FLAGS = {"beam": "{}", "no-history": "{} --history-turns 0", "greedy": "--beam 1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="training dialogues: ParlAI's text, Hugging Face's or XPersona's JSON")
    parser.add_argument("--held-out", help="dialogues to divide into valid and test; may repeat --data")
    parser.add_argument("--valid", help="the validation dialogues, instead of --held-out")
    parser.add_argument("--test", help="the test dialogues, instead of --held-out")
    parser.add_argument("--pretrained", help="a hub id or a directory (default: the preset's)")
    add_sweep_arguments(parser)


def check_settings(settings: argparse.Namespace) -> list[str]:
    required_keys = "epochs seeds sources alphas lengths combinations dialogue_penalties"
    swept_flags = "--rrm-alpha --rrm-source" + " --seed" * (len(settings.seeds) > 1)
    check_sweep_settings(settings, "turns_per_update", required_keys, swept_flags)
    if not {"beam"} <= set(settings.decodings) <= set(SEARCH_FLAGS):
        raise InputError(f"--size {settings.size}: decodings must be beam, with no-history or greedy.")
    if not set(settings.sources) <= {"full", "divide", "part"}:
        raise InputError(f"--size {settings.size}: each of sources must be full, divide or part.")
    if not settings.data:
        raise InputError("--data is missing: name a file of training dialogues. See --help.")
    if not bool(settings.valid) == bool(settings.test) != bool(settings.held_out):
        raise InputError("pass either --held-out, or both --valid and --test. See --help.")
    check_paths(settings, "data", "held_out", "valid", "test")
    for path in (settings.data, settings.held_out, settings.valid, settings.test):
        if path and not os.path.isfile(path):
            raise InputError(f"{path} is not a file. Name one file of dialogues.")
    if os.path.isdir(settings.pretrained):
        settings.pretrained = make_absolute(settings.pretrained)
    return ["workflow", "transformers"]


class Experiment:
    """Prepares the data, and queues the training and decoding of models on it."""

    def __init__(self, workflow: Workflow, settings: argparse.Namespace) -> None:
        self.workflow, self.settings = workflow, settings
        split_flags = ["--valid", settings.valid, "--test", settings.test]
        if settings.held_out:
            split_flags = ["--held-out", settings.held_out, "--valid-size", str(settings.valid_dialogues)]
        self.data = workflow.prepare(
            ["personachat", settings.data, *split_flags, "--pretrained", settings.pretrained],
            f"--distractors {settings.distractors}",
            input_files=list_files(settings.pretrained, "*.json", "merges.txt", "*.safetensors", "*.bin"),
        )
        # The count is 0 in a dry run before the data is prepared.
        turn_count = sum(path.read_bytes().count(b"\n") for path in self.data.glob("text/train.response"))
        self._update_count = math.ceil(turn_count / settings.turns_per_update) * settings.epochs

    def train(self, model: str, seed: int | None = None) -> Path:
        """Return the checkpoint of `model` with `seed`, by default the first."""
        seed = self.settings.seeds[0] if seed is None else seed
        settings, update_count, name = self.settings, self._update_count, model.removeprefix("rrm-")
        criterion = "itf_cross_entropy --itf-lambda 0"
        if model != BASELINE:
            criterion = "rrm_cross_entropy --rrm-source {} --rrm-alpha {}".format(*name.split("-", 1))
        flags = f"""
            --task divgen_dialogue --arch transfertransfo --criterion {criterion} --seed {seed}
            --optimizer fused_adam {settings.optimizer} --lr-scheduler polynomial_decay --total-num-update
            {update_count} --max-update {update_count} --distributed-world-size {settings.ranks}
            --batch-size {settings.turns_per_update // settings.ranks} --compute-dtype auto --num-workers 0
            --disable-validation --no-epoch-checkpoints --save-interval-updates {update_count // 4 + 1}"""
        return self.workflow.train(f"{name}-seed{seed}", self.data, flags) / "checkpoint_last.pt"

    def decode(self, model: str, flags: str = "", decoding: str = "beam", seed: int | None = None) -> Path:
        """Return the test log of `model` with `seed`, or without one the first seed's validation log."""
        split, seed = ("valid", self.settings.seeds[0]) if seed is None else ("test", seed)
        shared_flags = f"""--gen-subset {split} --task divgen_dialogue --seed {seed} --min-len 1
            --max-len-b 20 --lenpen 0.95 --lenpen-offset 5 --batch-size 32"""
        search_flags = SEARCH_FLAGS[decoding].format(self.settings.beam)
        return self.workflow.generate(self.data, self.train(model, seed), shared_flags, search_flags, flags)

    def build_row(self, model: str, flags: str | None = None, decoding: str = "beam") -> tables.Row:
        """Decode the test set with each seed. The paper's rows, without `flags`, also get perplexities."""
        row = tables.Row(
            [self.decode(model, flags or "", decoding, seed) for seed in self.settings.seeds], []
        )
        split_flags = "--split test" + " --history-turns 0" * (decoding == "no-history")
        for seed in self.settings.seeds if flags is None and decoding != "greedy" else ():
            path = self.workflow.measure_perplexity(self.data, self.train(model, seed), split_flags)
            row.perplexity_paths.append(path)
        return row

    def select(self, logs: dict[str, Path], objective: dict[str, str]) -> str:
        """Return the key of the validation log that is best for `objective`."""
        flags = tables.build_scoring_flags(self.data, "valid", "repeat-sentence-1 f1 length")
        return select_candidate(self.workflow, logs, objective, flags).system

    def select_combination(self, rrm_model: str, length: str) -> tuple[str, str]:
        """Return the best model and flags at the baseline's `length`, or the next: penalties shorten text."""
        settings, data = self.settings, self.data
        lengths = settings.lengths[settings.lengths.index(length) :][:2]
        all_parts = product(settings.combinations, settings.dialogue_penalties, lengths)
        all_flags = ["{} --repeat-dialogue {} {}".format(*parts).strip() for parts in all_parts]
        logs = {system: self.decode(*system) for system in product((BASELINE, rrm_model), all_flags)}
        logs |= {tables.BASELINE: self.decode(BASELINE, length), tables.HUMAN: data / "text/valid.response"}
        flags = tables.build_scoring_flags(data, "valid", *tables.TARGET_METRICS, "f1 length")
        scores = score_systems(self.workflow, logs, flags)
        return tables.select_combination(scores) if scores else next(iter(logs))


def run_steps(workflow: Workflow, settings: argparse.Namespace) -> None:
    workflow.begin_stage("prepare", "the pretrained model's subwords, and binary data")
    experiment = Experiment(workflow, settings)

    workflow.begin_stage("baseline", "the language and next-utterance losses alone")
    workflow.score(experiment.decode(BASELINE), "f1", f"--ref {experiment.data}/text/valid.response")

    workflow.begin_stage("sweep", "alpha by sentence Repeat-1, lengths by F1, then the best combination")
    alpha_logs = {}  # All runs are queued before the first selection waits for them.
    for decoding, source in product(settings.decodings, settings.sources):
        candidates = [f"rrm-{source}-{alpha}" for alpha in settings.alphas]
        run = partial(experiment.decode, decoding=decoding) if len(candidates) > 1 else experiment.train
        alpha_logs[decoding, source] = {model: run(model) for model in candidates}
    models = {key: experiment.select(logs, {"repeat-sentence-1": "min"}) for key, logs in alpha_logs.items()}
    method_flags = {}
    for name, flags in {tables.BASELINE: "", **settings.methods}.items():
        candidates = [f"{flags} {length}" if flags else length for length in settings.lengths]
        logs = {candidate: experiment.decode(BASELINE, candidate) for candidate in candidates}
        method_flags[name] = experiment.select(logs, {"f1": "max"})
    best = experiment.select_combination(models["beam", settings.sources[0]], method_flags[tables.BASELINE])

    workflow.begin_stage("train", "the other seeds")
    for seed, model in product(settings.seeds, [BASELINE, *models.values()]):
        experiment.train(model, seed)

    workflow.begin_stage("decode", "the test set, once for each row")
    rows, legend = {}, {}
    for decoding in settings.decodings:
        selected = [BASELINE, *(models[decoding, source] for source in settings.sources)]
        rows[decoding] = {model: experiment.build_row(model, decoding=decoding) for model in selected}
        legend[decoding] = SEARCH_FLAGS[decoding].format(settings.beam)
    method_rows = {name: experiment.build_row(BASELINE, flags) for name, flags in method_flags.items()}
    method_rows["best"] = experiment.build_row(*best)

    workflow.begin_stage("report", "Tables 4 to 7")
    legend |= method_flags | {"best": " with ".join(best)}
    tables.print_tables(workflow, rows, method_rows, experiment.data, legend)
