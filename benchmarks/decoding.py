"""Time beam search: stock fairseq, divgen_translation in fp32 and bf16, and CTranslate2 if it is installed.

    python benchmarks/decoding.py MODEL_DIR TEXT_PREFIX [--cases batched single wide joint] [--gpu]

MODEL_DIR contains a Transformer's checkpoint.pt, trained with --share-all-embeddings, its dict.*.txt and its
sentencepiece.model. TEXT_PREFIX.de and .en are parallel text, of which every fourth line is used.
"""

import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import sentencepiece
import torch
from tabulate import tabulate

import divgen_fairseq
from divgen_fairseq.adapters.checkpoints.export import export_checkpoint
from divgen_fairseq.adapters.options import has_fast_bf16
from divgen_fairseq.evaluation.system_output import read_output
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.metrics import score
from divgen_fairseq.tokenization.schemes.sentencepiece import WORD_START_MARKER, SentencePieceScheme

SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
USER_DIR_FLAGS = ["--user-dir", str(Path(divgen_fairseq.__file__).parent)]
BEAM_SIZE, LENGTH_PENALTY, MAX_TOKENS, LARGE_VOCAB_SIZE = 5, 1.7, 12_000, 31_000
PLUGIN_SYSTEMS = {
    "plugin fp32": "",
    "plugin bf16": "--compute-dtype bf16",
    "plugin bf16, --repeat-control 1": "--compute-dtype bf16 --repeat-control 1",
}


class Case(NamedTuple):
    """A workload, with its default number of lines and its additional `fairseq-generate` flags."""

    title: str
    line_count: int
    flags: str = ""


CASES = {
    "batched": Case("unmodified model", 1500),
    "single": Case("batch size 1", 150, "--batch-size 1"),
    "wide": Case(f"vocabulary padded to {LARGE_VOCAB_SIZE:,} types", 300),
    # An untrained model never generates EOS, so each output is as long as its batch's sources.
    "joint": Case("local joint attention, untrained", 64, "--max-len-a 1 --max-len-b 0 --batch-size 32"),
}


class Timing(NamedTuple):
    """The result of one run.

    Attributes:
        system: The row label.
        search_seconds: The time in the search alone, as fairseq reports it.
        total_seconds: The command's time, with startup, loading and printing. None for a library call.
        hypotheses: The decoded lines.
    """

    system: str
    search_seconds: float
    total_seconds: float | None
    hypotheses: list[str]


def write_test_split(directory: Path, args: argparse.Namespace, line_count: int) -> list[list[list[str]]]:
    """Write the dictionaries and a test split in fairseq's raw format.

    Args:
        directory: The output directory.
        args: The command-line arguments.
        line_count: The maximum number of sentence pairs.

    Returns:
        The source sentences and the target sentences, as lists of subwords.
    """
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(args.model / "sentencepiece.model"))
    sides = []
    for language in (args.src, args.tgt):
        shutil.copyfile(args.model / f"dict.{language}.txt", directory / f"dict.{language}.txt")
        sides.append(tokenizer.encode(read_lines(f"{args.text}.{language}")[::4][:line_count], out_type=str))
        text = "".join(" ".join(pieces) + "\n" for pieces in sides[-1])
        (directory / f"test.{args.src}-{args.tgt}.{language}").write_text(text, encoding="utf-8")
    return sides


def pad_vocabulary(directory: Path) -> None:
    """Pad the model and dictionaries in `directory` to `LARGE_VOCAB_SIZE`.

    The new embeddings are copies of <s>, which occurs in no target, so the search never selects them.
    """
    checkpoint = torch.load(directory / "model.pt", weights_only=True)
    weights = checkpoint["model"]
    padding_count = LARGE_VOCAB_SIZE - len(weights["decoder.output_projection.weight"])
    for name in weights:
        if name.endswith(("embed_tokens.weight", "output_projection.weight")):
            weights[name] = torch.cat([weights[name], weights[name][:1].expand(padding_count, -1)])
    checkpoint["extra_state"].clear()
    torch.save(checkpoint, directory / "model.pt")
    for path in directory.glob("dict.*.txt"):
        with path.open("a", encoding="utf-8") as dictionary:
            dictionary.writelines(f"{WORD_START_MARKER}filler{index} 0\n" for index in range(padding_count))


def write_joint_model(directory: Path, language_flags: list[str]) -> None:
    """Write an untrained joint attention model.

    Args:
        directory: Contains the test split, and receives model.pt.
        language_flags: fairseq's -s and -t with their values.
    """
    flags = (
        "--arch local_joint_attention_iwslt_de_en --dataset-impl raw --train-subset test "
        "--disable-validation --optimizer sgd --lr 0 --batch-size 8 --max-update 1 --cpu"
    )
    command = [SCRIPTS_DIRECTORY / "fairseq-train", directory, *USER_DIR_FLAGS, *language_flags]
    subprocess.run([*command, *flags.split(), "--save-dir", directory], check=True, capture_output=True)
    (directory / "checkpoint_last.pt").replace(directory / "model.pt")


def time_fairseq_generate(system: str, directory: Path, flags: list[str]) -> Timing:
    """Run and time `fairseq-generate`.

    Args:
        system: The row label.
        directory: Contains the data and model.pt.
        flags: Additional flags, which override the defaults.
    """
    default_flags = (
        f"--dataset-impl raw --beam {BEAM_SIZE} --lenpen {LENGTH_PENALTY} --max-tokens {MAX_TOKENS} "
        "--required-batch-size-multiple 1 --num-workers 0 --post-process sentencepiece"
    )
    command = [SCRIPTS_DIRECTORY / "fairseq-generate", directory, "--path", directory / "model.pt"]
    command += [*default_flags.split(), *flags]
    log_path, start_time = directory / "generate.log", time.perf_counter()
    with log_path.open("w") as log_file:
        exit_code = subprocess.run(command, stdout=log_file, stderr=subprocess.STDOUT).returncode
    total_seconds, log_text = time.perf_counter() - start_time, log_path.read_text(encoding="utf-8")
    if exit_code:
        sys.exit(f"{system} failed:\n{log_text[-2000:]}")
    hypotheses = list(read_output(str(log_path)).hypotheses)
    (sentences_per_second,) = re.findall(r"([\d.]+) sentences/s", log_text)
    return Timing(system, len(hypotheses) / float(sentences_per_second), total_seconds, hypotheses)


def time_ctranslate2(directory: Path, sources: list[list[str]], is_batched: bool) -> Iterator[Timing]:
    """Convert the model to CTranslate2, and time it in float32 and in int8.

    Args:
        directory: Contains the dictionaries and model.pt.
        sources: The subwords of each source sentence.
        is_batched: Whether to decode 2,048 tokens per batch instead of one sentence.
    """
    import ctranslate2

    converter = ctranslate2.converters.FairseqConverter(str(directory / "model.pt"), str(directory))
    model_path = converter.convert(str(directory / "ctranslate2"), force=True)
    batch_options = {"max_batch_size": 2048, "batch_type": "tokens"} if is_batched else {"max_batch_size": 1}
    scheme = SentencePieceScheme()
    for dtype in ("float32", "int8"):
        translator = ctranslate2.Translator(
            model_path, compute_type=dtype, intra_threads=torch.get_num_threads()
        )
        start_time = time.perf_counter()
        results = translator.translate_batch(
            sources,
            beam_size=BEAM_SIZE,
            length_penalty=LENGTH_PENALTY,
            max_decoding_length=200,
            **batch_options,
        )
        search_seconds = time.perf_counter() - start_time
        hypotheses = [scheme.merge_line(" ".join(result.hypotheses[0])) for result in results]
        yield Timing(f"CTranslate2 {dtype}", search_seconds, None, hypotheses)


def run_case(name: str, directory: Path, args: argparse.Namespace) -> None:
    """Time every system on one case, and print a table.

    Args:
        name: A key of `CASES`.
        directory: An empty working directory.
        args: The command-line arguments.
    """
    case, language_flags = CASES[name], ["-s", args.src, "-t", args.tgt]
    sources, targets = write_test_split(directory, args, args.lines or case.line_count)
    if name == "joint":
        write_joint_model(directory, language_flags)
    else:
        export_checkpoint(args.model / "checkpoint.pt", directory / "model.pt")
    if name == "wide":
        pad_vocabulary(directory)

    common_flags = [*language_flags, *case.flags.split(), *([] if args.gpu else ["--cpu"])]
    systems = {"fairseq": common_flags + (USER_DIR_FLAGS if name == "joint" else [])}
    if args.gpu:
        systems["fairseq --fp16"] = [*systems["fairseq"], "--fp16"]
    has_bf16 = has_fast_bf16(torch.device("cuda" if args.gpu else "cpu"))
    for system, flags in PLUGIN_SYSTEMS.items():
        if has_bf16 or "bf16" not in flags:
            systems[system] = [*common_flags, *USER_DIR_FLAGS, "--task", "divgen_translation", *flags.split()]
    if name == "batched":
        systems["plugin fp32, --repeat-control 1"] = [*systems["plugin fp32"], "--repeat-control", "1"]
    runs = []
    for _ in range(args.repeats):
        runs.append([time_fairseq_generate(system, directory, flags) for system, flags in systems.items()])
        if name != "joint" and not args.gpu and importlib.util.find_spec("ctranslate2"):
            runs[-1] += time_ctranslate2(directory, sources, is_batched=name != "single")
    best_timings = [
        min(timings, key=lambda timing: timing.search_seconds) for timings in zip(*runs, strict=True)
    ]

    baseline, references = best_timings[0], [" ".join(pieces) for pieces in targets]
    rows = [
        (
            timing.system,
            timing.search_seconds,
            baseline.search_seconds / timing.search_seconds,
            timing.total_seconds,
            score(timing.hypotheses, references, ["bleu"])["bleu"].score,
            sum(map(str.__eq__, timing.hypotheses, baseline.hypotheses)),
        )
        for timing in best_timings
    ]
    hardware = torch.cuda.get_device_name() if args.gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{case.title}: {len(sources):,} lines, {hardware}\n")
    headers = ["", "decoding (s)", "speedup", "total (s)", "BLEU", "lines equal to fairseq's"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".2f"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, metavar="MODEL_DIR")
    parser.add_argument("text", metavar="TEXT_PREFIX")
    parser.add_argument("--src", default="de")
    parser.add_argument("--tgt", default="en")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--lines", type=int, help="number of lines to decode (default: depends on the case)")
    parser.add_argument("--repeats", type=int, default=1, help="runs per system; the fastest is reported")
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    for name in args.cases:
        with tempfile.TemporaryDirectory() as directory:
            run_case(name, Path(directory), args)


if __name__ == "__main__":
    main()
