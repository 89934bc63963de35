"""Time every command, with its peak memory, at the base size and at ten times that size.

    python benchmarks/scaling.py CORPORA --work DIR [--times 1 10] [--only score 'prepare d']

"Command time and memory" in docs/results.md lists the files in CORPORA. DIR caches the inputs for later
runs. Run it on an idle machine.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from divgen_fairseq.fileio.text import iter_lines
from divgen_fairseq.tokenization.schemes.subword_nmt import SubwordNmtScheme

SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
PLUGIN_DIRECTORY = Path(__file__).resolve().parents[1] / "divgen_fairseq"
FAIRSEQ_FLAGS = f"--user-dir {PLUGIN_DIRECTORY} --cpu --num-workers 0"
TRAIN_FLAGS = (
    f"{FAIRSEQ_FLAGS} --criterion itf_cross_entropy --optimizer fused_adam --lr 1e-3 --disable-validation"
)
# A small model and a short search expose the per-line overhead outside the model.
SMALL_MODEL_FLAGS = (
    "--decoder-embed-dim 64 --encoder-layers 1 --decoder-layers 1 --max-tokens 1000 --max-update 1"
)
TRANSFORMER_FLAGS = "--task divgen_translation --arch rrm_transformer --share-all-embeddings"
SEARCH_FLAGS = f"{FAIRSEQ_FLAGS} --beam 1 --min-len 15 --max-len-b 15 --repeat-control 1"
SMALL_GPT_SCRIPT = """
from divgen_fairseq.tokenization.pretrained import import_transformers
with import_transformers("distilbert/distilgpt2") as transformers:
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("gpt")
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
"""
DIGITS_TO_LETTERS = str.maketrans("0123456789", "abcdefghij")


class Job(NamedTuple):
    """A command to time.

    Attributes:
        command: The command line, which runs in the directory of its scale.
        output: The directory that it writes, if any.
        dependencies: The directories that it reads: inputs of `InputWriter`, or outputs of other jobs.
    """

    command: str
    output: str = ""
    dependencies: tuple[str, ...] = ()


def build_jobs(scale: int) -> dict[str, Job]:
    """Return the jobs for `scale` times the base size, by row name."""
    layer_count = 2 * scale - 1  # With the embeddings, this is 3.9 million parameters per unit of scale.
    score_command = "divgen score texts/hyp --ref texts/ref"
    compare_command = "divgen compare a=seeds/[012] b=seeds/[345] --ref texts/ref"
    translation_arguments = (
        f"parallel --path translation-model/checkpoint_last.pt --task divgen_translation {SEARCH_FLAGS}"
    )
    dialogue_arguments = (
        f"dialogue --path dialogue-model/checkpoint_last.pt --task divgen_dialogue {SEARCH_FLAGS}"
    )
    checkpoint_paths = " ".join(f"large/checkpoint_1_{update}.pt" for update in range(1, 6))
    return {
        "path": Job("divgen path"),
        "score, Repeat and DIST": Job(
            f"{score_command} --metrics repeat dist-1 dist-2", dependencies=("texts",)
        ),
        "score, all metrics": Job(score_command, dependencies=("texts",)),
        "sacrebleu": Job("sacrebleu texts/ref -i texts/hyp -tok none", dependencies=("texts",)),
        "compare": Job(compare_command, dependencies=("texts", "seeds")),
        "compare --html": Job(
            f"{compare_command} --source texts/ref --html page.html", dependencies=("texts", "seeds")
        ),
        "prepare parallel": Job(
            "divgen prepare parallel captions --src de --tgt en --out parallel", "parallel", ("captions",)
        ),
        "prepare iwslt14": Job(
            "divgen prepare iwslt14 archive/de-en.tgz --out iwslt14", "iwslt14", ("archive",)
        ),
        "prepare dialogue": Job(
            f"divgen prepare dialogue dailydialog/all.txt --test-size {150 * scale} --out dialogue",
            "dialogue",
            ("dailydialog",),
        ),
        "prepare personachat": Job(
            "divgen prepare personachat personas/all.json --valid-size 0.1 --pretrained gpt --out persona",
            "persona",
            ("personas", "gpt"),
        ),
        "train, translation": Job(
            f"fairseq-train parallel {TRAIN_FLAGS} {TRANSFORMER_FLAGS} {SMALL_MODEL_FLAGS} "
            "--encoder-embed-dim 64 --encoder-ffn-embed-dim 64 --decoder-ffn-embed-dim 64 "
            "--save-dir translation-model",
            "translation-model",
            ("parallel",),
        ),
        "train, dialogue": Job(
            f"fairseq-train dialogue {TRAIN_FLAGS} --task divgen_dialogue --arch residual_lstm "
            f"{SMALL_MODEL_FLAGS} --save-dir dialogue-model",
            "dialogue-model",
            ("dialogue",),
        ),
        "generate, translation": Job(
            f"fairseq-generate {translation_arguments}", dependencies=("translation-model",)
        ),
        "generate, dialogue": Job(f"fairseq-generate {dialogue_arguments}", dependencies=("dialogue-model",)),
        "interactive, translation": Job(
            f"fairseq-interactive {translation_arguments} --input parallel/subwords/test.de "
            "--buffer-size 1000 --batch-size 128",
            dependencies=("translation-model",),
        ),
        "interactive, dialogue": Job(
            f"fairseq-interactive {dialogue_arguments} --input dailydialog/turns.txt",
            dependencies=("dialogue-model",),
        ),
        "average": Job(f"divgen average {checkpoint_paths} --out averaged.pt", dependencies=("large",)),
        "export": Job("divgen export large/checkpoint_last.pt --out stock.pt", dependencies=("large",)),
        "perplexity": Job(
            "divgen perplexity persona --path persona-model/checkpoint_last.pt --cpu",
            dependencies=("persona-model",),
        ),
        # These only build dependencies, and are not reported.
        "_large": Job(
            f"fairseq-train parallel {TRAIN_FLAGS} {TRANSFORMER_FLAGS} --encoder-embed-dim 256 "
            f"--encoder-ffn-embed-dim 1024 --encoder-layers {layer_count} --decoder-layers {layer_count} "
            "--max-tokens 200 --max-update 5 --save-interval-updates 1 --save-dir large",
            "large",
            ("parallel",),
        ),
        "_persona-model": Job(
            f"fairseq-train persona {TRAIN_FLAGS} --task divgen_dialogue --arch transfertransfo "
            "--batch-size 2 --max-update 1 --save-dir persona-model",
            "persona-model",
            ("persona",),
        ),
    }


def vary_line(line: str, copy_index: int) -> str:
    """Rotate the words and add a suffix to the long ones, so that each copy has new lines and words.

    Args:
        line: A line of the corpus.
        copy_index: Selects the rotation and the suffix. Copy 0 is unchanged.
    """
    if not copy_index or not (words := line.split()):
        return line
    suffix, rotation = str(copy_index).translate(DIGITS_TO_LETTERS), copy_index % len(words)
    words = [word + suffix if len(word) > 8 and word.isalpha() else word for word in words]
    return " ".join(words[rotation:] + words[:rotation])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Stream `lines` to `path`."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


class InputWriter:
    """Writes the benchmark's inputs. It streams them, because a child process inherits our peak memory.

    Args:
        corpora_directory: Contains the source corpora.
        scale: The number of copies of each corpus.
    """

    def __init__(self, corpora_directory: Path, scale: int) -> None:
        self._corpora_directory, self._scale = corpora_directory, scale

    def write_input(self, directory: Path) -> None:
        """Create `directory`, and write the input that has its name."""
        writers = {
            "texts": self._write_texts,
            "seeds": self._write_seed_outputs,
            "captions": self._write_captions,
            "archive": self._write_iwslt14_archive,
            "dailydialog": self._write_dailydialog,
            "personas": self._write_personachat,
            "gpt": self._write_small_gpt,
        }
        directory.mkdir(parents=True, exist_ok=True)
        writers[directory.name](directory)

    def _iter_scaled_lines(
        self, name: str, transform: Callable[[str, int], str] = vary_line
    ) -> Iterator[str]:
        for copy_index in range(self._scale):
            for line in iter_lines(self._corpora_directory / name):
                yield transform(line, copy_index)

    def _write_texts(self, directory: Path) -> None:
        scheme = SubwordNmtScheme()

        def merge_and_vary_line(line: str, copy_index: int) -> str:
            return vary_line(scheme.merge_line(line), copy_index)

        for name in ("hyp", "ref"):
            write_lines(
                directory / name, self._iter_scaled_lines(f"outputs/lstm.{name}.en", merge_and_vary_line)
            )

    def _write_seed_outputs(self, directory: Path) -> None:
        """Write six copies of the hypotheses, each with a random 5% of the words dropped."""
        rng = random.Random(0)
        for seed in "012345":
            sentences = map(str.split, iter_lines(directory.parent / "texts/hyp"))
            lines = (" ".join(word for word in words if rng.random() > 0.05) for words in sentences)
            write_lines(directory / seed, lines)

    def _write_captions(self, directory: Path) -> None:
        for template in ("train.{}.gz", "valid.{}", "test.{}"):
            for name in map(template.format, ("de", "en")):
                write_lines(directory / name.removesuffix(".gz"), self._iter_scaled_lines(f"multi30k/{name}"))

    def _write_iwslt14_archive(self, directory: Path) -> None:
        """Write a tenth of the real archive's pairs per copy, roughly detokenized."""
        with tarfile.open(directory / "de-en.tgz", "w:gz", compresslevel=1) as archive:
            for language in ("de", "en"):
                train_path = directory / f"train.tags.de-en.{language}"
                lines = self._iter_scaled_lines(f"iwslt14/train-partial.{language}.gz")
                lines = itertools.islice(lines, 17_500 * self._scale)
                write_lines(
                    train_path,
                    (line.replace(" ,", ",").replace(" .", ".").replace(" &apos;", "'") for line in lines),
                )
                for path in (train_path, *self._corpora_directory.glob(f"iwslt14/raw/*.{language}.xml")):
                    archive.add(path, f"de-en/{path.name}")

    def _write_dailydialog(self, directory: Path) -> None:
        def vary_turns(line: str, copy_index: int) -> str:
            return "__eou__ ".join(f"{vary_line(turn, copy_index)} " for turn in line.split("__eou__"))

        dialogues = self._iter_scaled_lines("dailydialog/dialogues_train.txt.gz", vary_turns)
        write_lines(directory / "all.txt", dialogues)
        first_turns = (line.partition("__eou__")[0] for line in iter_lines(directory / "all.txt"))
        write_lines(directory / "turns.txt", itertools.islice(first_turns, 50 * self._scale))

    def _write_personachat(self, directory: Path) -> None:
        entries = json.loads((self._corpora_directory / "personachat/xpersona_train.json").read_bytes())
        scaled_entries = [
            {
                "persona": [vary_line(line, copy_index) for line in entry["persona"]],
                "dialogue": [[vary_line(line, copy_index) for line in turn] for turn in entry["dialogue"]],
            }
            for copy_index in range(self._scale)
            for entry in entries
        ]
        write_lines(directory / "all.json", [json.dumps(scaled_entries)])

    def _write_small_gpt(self, directory: Path) -> None:
        command = [sys.executable, "-c", SMALL_GPT_SCRIPT]
        subprocess.run(command, cwd=directory.parent, check=True, capture_output=True)


class JobRunner:
    """Runs the jobs of one scale, and caches their inputs and outputs.

    Args:
        corpora_directory: Contains the source corpora.
        work_directory: Receives one subdirectory per scale.
        scale: The multiple of the base size.
    """

    def __init__(self, corpora_directory: Path, work_directory: Path, scale: int) -> None:
        self._directory = work_directory / f"{scale}x"
        self._input_writer = InputWriter(corpora_directory, scale)
        self._jobs = build_jobs(scale)

    def run_job(self, name: str) -> str:
        """Run the job `name`, and return its wall time, CPU time and peak memory as Markdown table cells."""
        job = self._jobs[name]
        self._build_dependencies(job)
        self._directory.mkdir(parents=True, exist_ok=True)
        if job.output:
            (self._directory / f"{job.output}.done").unlink(missing_ok=True)
            shutil.rmtree(self._directory / job.output, ignore_errors=True)
        program, *arguments = job.command.split()
        with (self._directory / "last.log").open("w") as log:
            start_time = time.perf_counter()
            child = subprocess.Popen(
                [SCRIPTS_DIRECTORY / program, *arguments], cwd=self._directory, stdout=log, stderr=log
            )
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start_time
        if child.returncode:
            sys.exit(f"{job.command} failed. See {log.name}")
        if job.output:
            (self._directory / f"{job.output}.done").touch()
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return f"{seconds:.2f} s | {usage.ru_utime + usage.ru_stime:.2f} s | {peak_bytes / 1e6:,.0f} MB"

    def _build_dependencies(self, job: Job) -> None:
        job_names_by_output = {other_job.output: name for name, other_job in self._jobs.items()}
        for dependency in job.dependencies:
            if (marker_path := self._directory / f"{dependency}.done").exists():
                continue
            if dependency in job_names_by_output:
                self.run_job(job_names_by_output[dependency])
            else:
                self._input_writer.write_input(self._directory / dependency)
                marker_path.touch()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument(
        "--times", dest="scales", type=int, nargs="+", default=[1, 10], help="multiples of the base size"
    )
    parser.add_argument("--only", nargs="+", default=[""], help="prefixes of the names of the rows to run")
    args = parser.parse_args()
    runners = [JobRunner(args.corpora.resolve(), args.work.resolve(), scale) for scale in args.scales]
    print("| Command |", *(f"{scale}x: time | CPU time | peak memory |" for scale in args.scales))
    for name in build_jobs(1):
        if name.startswith(tuple(args.only)) and not name.startswith("_"):
            print(f"| {name} |", *(f"{runner.run_job(name)} |" for runner in runners), flush=True)


if __name__ == "__main__":
    main()
