"""The RRM paper's Tables 1 to 3 on IWSLT14 German-English, with other methods against repetition."""

import argparse
import json
import os
import re
import shutil
from itertools import product
from pathlib import Path

from divgen_fairseq.errors import InputError
from workflow.naming import list_files, list_parallel_files
from workflow.selection import Choice, select_candidate
from workflow.settings import add_sweep_arguments, check_paths, check_sweep_settings
from workflow.steps import Workflow

RRM_FLAGS, PAPER_ALPHA = "--criterion rrm_cross_entropy --rrm-alpha", 0.3
# For each method, the preset's list of strengths, and the flags that precede one.
METHODS = {
    "rrm": ("alphas", RRM_FLAGS),
    "itf": ("itf_lambdas", "--criterion itf_cross_entropy --itf-lambda"),
    "unlikelihood": ("unlikelihood_alphas", "--criterion unlikelihood_cross_entropy --unlikelihood-alpha"),
    "rrm-strong": ("strong_alphas", RRM_FLAGS),
    "rrm-center": ("centered_alphas", "--criterion rrm_cross_entropy --rrm-center --rrm-alpha"),
}
# A system is the name of its runs, and its training flags.
System = tuple[str, str]
BASELINE: System = ("baseline", "--criterion itf_cross_entropy --itf-lambda 0")
CONTROL: System = ("control", f"{RRM_FLAGS} 0")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="de-en.tgz (default: download it), or a directory of tokenized splits")
    parser.add_argument("--train", default="train", metavar="NAME", help="train on NAME.de and NAME.en there")
    parser.add_argument("--from", metavar="DIR", help="fine-tune DIR/checkpoint.pt, with DIR's vocabulary")
    parser.add_argument("--start", choices=("table", "all"), help="the baseline's weights that others copy")
    add_sweep_arguments(parser)


def check_settings(settings: argparse.Namespace) -> list[str]:
    required_keys = "seeds baseline_seeds other_seeds alphas length_penalties combined_length_penalties"
    required_keys += " repeat_controls averaged_epochs validation_shards"
    check_sweep_settings(settings, "tokens_per_update", required_keys, "--seed --rrm-alpha")
    if settings.start not in ("table", "all"):
        raise InputError(f"--size {settings.size}: start must be table or all, but is {settings.start!r}.")
    for text in f"{settings.strength_constraints} {settings.combination_constraints}".split():
        if not re.fullmatch(r"(bleu|chrf|repeat|length)=\d*\.?\d+%?", text):
            raise InputError(f"--size {settings.size}: {text} is not a limit like bleu=0.5 or length=2%.")
    check_paths(settings, "data", "from")
    settings.pretrained = getattr(settings, "from")
    if "/" in settings.train:
        raise InputError(f"--train must name files in the --data directory itself, but is {settings.train}.")
    if settings.pretrained and not os.path.isfile(f"{settings.pretrained}/checkpoint.pt"):
        raise InputError(f"--from {settings.pretrained} has no checkpoint.pt.")
    if (settings.pretrained or settings.train != "train") and not os.path.isdir(settings.data or ""):
        raise InputError("--from and --train need --data to be a directory of text.")
    if not (shutil.which("java") or settings.dry_run or settings.stage not in (None, "report")):
        raise InputError("Meteor needs Java. Install it, as with: apt install default-jre-headless")
    return ["workflow", "meteor"]


class Experiment:
    """Prepares the data, and queues the training and decoding of systems on it."""

    def __init__(self, workflow: Workflow, settings: argparse.Namespace) -> None:
        self.workflow, self.settings, self.length_penalty = workflow, settings, settings.length_penalties[0]
        corpus, pretrained = settings.data, settings.pretrained
        if not os.path.isdir(corpus or ""):
            self.data = workflow.prepare("iwslt14", [corpus] if corpus else [], settings.archive_vocabulary)
            return
        self.data = workflow.prepare(
            ["parallel", corpus, "--src", "de", "--tgt", "en", "--train", settings.train],
            ["--vocabulary-from", pretrained] if pretrained else settings.text_vocabulary,
            input_files=list_parallel_files(corpus, (settings.train, "valid", "test"), "de", "en")
            + list_files(pretrained, "dict*.txt", "sentencepiece.model", "bpe.codes", "divgen.json"),
        )

    def train(self, system: System, seed: int | None = None) -> Path:
        """Return the averaged checkpoint of `system` with `seed`, by default its first."""
        settings = self.settings
        if seed is None:
            seed = (settings.baseline_seeds if system == BASELINE else settings.seeds)[0]
        schedule = (settings.pretrained and settings.pretrained_schedule) or settings.baseline_schedule
        flags = [schedule, f"--seed {seed}"]
        if system != BASELINE:
            start = self.train(BASELINE, seed if seed in settings.baseline_seeds else None)
            # Runs of release 0.1.0 started from this file, which omits the final checkpoint.
            start = next(start.parent.glob(f"averaged-{settings.averaged_epochs}.pt"), start)
            flags[0] = f"--token-table-from {start} {schedule}"
            if settings.start == "all":
                flags[0] = f"--finetune-from-model {start} {settings.fine_tuning_schedule}"
        elif settings.pretrained:
            flags.append(["--finetune-from-model", f"{settings.pretrained}/checkpoint.pt"])
        shared_flags = f"""
            {settings.model} --optimizer fused_adam {settings.optimizer} --label-smoothing 0.1
            --compute-dtype auto --distributed-world-size {settings.ranks}
            --max-tokens {settings.tokens_per_update // settings.ranks}
            --keep-last-epochs {settings.averaged_epochs}"""
        run = self.workflow.train(f"{system[0]}-seed{seed}", self.data, shared_flags, *flags, system[1])
        return self.workflow.average(run, settings.averaged_epochs)

    def decode(self, checkpoint: Path, flags: str = "", length_penalty: float | None = None) -> Path:
        """Return the test log of `checkpoint`, by default with the selected length penalty."""
        lenpen = self.length_penalty if length_penalty is None else length_penalty
        search_flags = f"--task divgen_translation --beam 5 --lenpen {lenpen} --max-tokens 8000"
        return self.workflow.generate(self.data, checkpoint, search_flags, flags)

    def validate(self, system: System, flags: str = "", length_penalty: float | None = None) -> Path:
        """Return the validation log of the first seed of `system`."""
        split_flags = f"--gen-subset valid --num-shards {self.settings.validation_shards}"
        return self.decode(self.train(system), f"{flags} {split_flags}", length_penalty)

    def select(self, candidates: dict, baseline: System | None = None, constraints: str = "") -> Choice:
        """Select the lowest Repeat within `constraints` of `baseline`, or without one the highest BLEU."""
        flags = f"--ref {self.data}/text/valid.en --partial --metrics bleu chrf repeat length"
        objective, log = ({"repeat": "min"}, self.validate(baseline)) if baseline else ({"bleu": "max"}, None)
        return select_candidate(self.workflow, candidates, objective, flags, log, constraints)

    def check_baseline(self) -> None:
        """Print the first baseline's BLEU, and fail if it is too low on the standard archive."""
        from divgen_fairseq.datasets.translation.iwslt14 import STANDARD_PAIR_COUNTS

        workflow, data, min_bleu = self.workflow, self.data, self.settings.min_baseline_bleu
        if workflow.score(self.validate(BASELINE), "bleu", f"--partial --ref {data}/text/valid.en") is None:
            return
        manifest = json.loads((data / "divgen.json").read_bytes())
        pair_counts = {split: entry["pairs"] for split, entry in manifest["splits"].items()}
        if min_bleu and manifest["corpus"] == "iwslt14" and pair_counts == STANDARD_PAIR_COUNTS:
            bleu = workflow.score(self.decode(self.train(BASELINE)), "bleu", f"--ref {data}/text/test.en")
            if bleu is not None and bleu < min_bleu:
                raise InputError(
                    f"the first baseline has {bleu:.2f} test BLEU, but the paper has 35.61. Likely causes: "
                    "divergence (see its train.log), bf16 (try -- --compute-dtype fp32), --ranks, or other "
                    f"flags or settings. To continue, lower min_baseline_bleu from {min_bleu} in a preset."
                )

    def select_combination(self, systems: dict[str, System], strengths: list, penalties: list) -> Choice:
        """Select the name of one of `systems`, a strength of repeat control and a length penalty."""
        logs = {
            (name, strength, lenpen): self.validate(systems[name], f"--repeat-control {strength}", lenpen)
            for name, strength, lenpen in product(systems, strengths, penalties)
        }
        return self.select(logs, BASELINE, self.settings.combination_constraints)


def print_report(workflow: Workflow, data: Path, rows: dict[str, list[Path]]) -> None:
    """Print the comparisons of the test logs in `rows`."""
    flags = f"--ref {data}/text/test.en --source {data}/subwords/test.de --metrics bleu chrf repeat"
    flags += " repeat-content loops repeat-missing length"
    word_flags = f"--words 20 --train-targets {data}/text/train.en"
    if any(len(line.split()) > 50 for line in (data / "subwords/test.de").read_bytes().splitlines()):
        word_flags += " --word-bucket long"
    print(workflow.compare("against-baseline", rows, flags, "meteor", word_flags))
    print("Published Repeat / BLEU / Meteor: baseline 1.244 / 35.61 / 35.76, rrm-0.3 1.229 / 35.71 / 35.77\n")
    paired = {name: logs for name, logs in rows.items() if re.fullmatch(r"control|rrm-\d.*", name)}
    print("Against the control, which has the same start, updates and seeds:\n")
    print(workflow.compare("against-control", paired, flags, "--paired-seeds --words 0"))
    omitted = {"baseline", "block-3-grams", "repeat-control", *paired} - {"control"}
    others = {name: logs for name, logs in rows.items() if name not in omitted}
    print("The other systems against the control, since a second training alone may beat the baseline:\n")
    print(workflow.compare("others-against-control", others, flags, "--words 0"))


def run_steps(workflow: Workflow, settings: argparse.Namespace) -> None:
    workflow.begin_stage("prepare", "subwords and binary data")
    experiment = Experiment(workflow, settings)

    workflow.begin_stage("baseline", "plain cross-entropy, and the length penalty with the best BLEU")
    if len(settings.length_penalties) > 1:
        logs = {lenpen: experiment.validate(BASELINE, "", lenpen) for lenpen in settings.length_penalties}
        experiment.length_penalty = experiment.select(logs).system
    experiment.check_baseline()
    baselines = [experiment.train(BASELINE, seed) for seed in settings.baseline_seeds]

    workflow.begin_stage("sweep", "each method's strength, by validation Repeat, then the best combination")
    experiment.validate(CONTROL)
    sweeps = {
        name: {value: experiment.validate((name, f"{flags} {value}")) for value in getattr(settings, key)}
        for name, (key, flags) in METHODS.items()
        if getattr(settings, key)
    }
    constraints, strengths = settings.strength_constraints, settings.repeat_controls
    choices = {name: experiment.select(logs, CONTROL, constraints) for name, logs in sweeps.items()}
    selected = {name: (name, f"{METHODS[name][1]} {choice.system}") for name, choice in choices.items()}
    candidates = {"baseline": BASELINE} | selected
    name, *_ = experiment.select_combination(candidates, strengths[:1], [experiment.length_penalty]).system
    candidates = {"baseline": BASELINE, name: candidates[name]}  # The baseline may have more BLEU to lose.
    combination = experiment.select_combination(candidates, strengths, settings.combined_length_penalties)
    best_name, best_strength, best_length_penalty = combination.system

    workflow.begin_stage("train", "the other seeds, and the Euclidean distance")
    # The selected alpha, the paper's, and the one that the paper's rule selects.
    alphas = (choices["rrm"].system, PAPER_ALPHA, choices["rrm"].unconstrained_system)
    systems = {"control": CONTROL, **{f"rrm-{alpha}": ("rrm", f"{RRM_FLAGS} {alpha}") for alpha in alphas}}
    systems["euclidean"] = ("euclidean", f"{selected['rrm'][1]} --rrm-distance euclidean")
    systems |= {name: system for name, system in selected.items() if name != "rrm"}
    models = {"baseline": baselines}
    for name, system in systems.items():
        seeds = settings.seeds if system[0] in ("control", "rrm", best_name) else settings.other_seeds
        models[name] = [experiment.train(system, seed) for seed in seeds]

    workflow.begin_stage("decode", "the test set, once for each row")
    rows = {name: [experiment.decode(path) for path in paths] for name, paths in models.items()}
    rows["block-3-grams"] = [experiment.decode(path, "--no-repeat-ngram-size 3") for path in baselines]
    rows["repeat-control"] = [experiment.decode(path, "--repeat-control 1") for path in baselines]
    best_flags = f"--repeat-control {best_strength}"
    best_row = f"rrm-{alphas[0]}" if best_name == "rrm" else best_name
    rows["best"] = [experiment.decode(path, best_flags, best_length_penalty) for path in models[best_row]]

    workflow.begin_stage("report", "Tables 1 to 3")
    print_report(workflow, experiment.data, rows)
    print(f"Selected on validation: --lenpen {experiment.length_penalty}")
    for name, choice in choices.items():
        print(f"  {name}: {selected[name][1]}{choice.remarks}")
    print(f"  best: {best_row} with {best_flags} --lenpen {best_length_penalty}{combination.remarks}")
