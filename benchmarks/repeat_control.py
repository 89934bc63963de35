"""Measure repeat control against its baselines, with paired 95% intervals. An interrupted run resumes.

    python benchmarks/repeat_control.py DATA CASE --work DIR [--split valid] [--stride N] [--systems ...]

DATA holds model/ (a German-English fairseq Transformer), iwslt14/{valid,test}.{de,en},
newstest2014/newstest2014.{de,en}.gz and summaries/news.jsonl.gz. A system is `baseline`, or KEY=VALUE pairs
joined by commas. A key is a keyword of `generate`, or a constant of `TranslationPenalty`, for ablations.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
from tabulate import tabulate

from divgen_fairseq.decoding.repeat_penalties import translation
from divgen_fairseq.evaluation.comparison import Comparison
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.kernels.allocator import keep_freed_memory
from divgen_fairseq.metrics import Settings
from divgen_fairseq.metrics.registry import select_metrics

QUALITY_METRICS = ("bleu", "chrf")
COUNT_METRICS = ("repeat", "repeat-content", "loops", "repeat-missing", "length")
TRANSLATION_PREFIX = "translate English to German: "
# Maps a batch of sources and keyword options to the outputs.
Decoder = Callable[[list[str], dict[str, Any]], list[str]]


class Case(NamedTuple):
    corpus: str
    model: str | None = None
    """A transformers model, or None for the fairseq model."""
    prefix: str = ""
    batch_size: int = 40
    tokenize: str = "13a"


CASES = {
    "iwslt14": Case("iwslt14", tokenize="none"),
    "unspaced": Case("iwslt14", tokenize="none"),
    "t5-small": Case("newstest2014", "google-t5/t5-small", TRANSLATION_PREFIX, 10),
    "flan-t5-base": Case("newstest2014", "google/flan-t5-base", TRANSLATION_PREFIX, 10),
    "summaries": Case("summaries", "google-t5/t5-small", "summarize: ", 2),
}


def read_pairs(data_directory: Path, corpus: str, split: str) -> list[tuple[str, str]]:
    """Return the sources and references of a split."""
    if corpus == "summaries":
        records = map(json.loads, read_lines(data_directory / "summaries/news.jsonl.gz"))
        pairs = [(" ".join(record["article"].split()), record["summaries"][0]) for record in records]
        return pairs[:29] if split == "valid" else pairs[29:]
    if corpus == "iwslt14":
        sides = (read_lines(data_directory / f"iwslt14/{split}.{language}") for language in ("de", "en"))
        pairs = list(zip(*sides, strict=True))
        return pairs[::4][:1500] if split == "valid" else pairs
    paths = (data_directory / f"newstest2014/newstest2014.{language}.gz" for language in ("en", "de"))
    pairs = list(zip(*map(read_lines, paths), strict=True))
    return pairs[:1000] if split == "valid" else pairs[1000:]


def load_transformers_decoder(case: Case) -> Decoder:
    """Decode with beam 4 and no other setting."""
    from divgen_fairseq.tokenization.pretrained import import_transformers

    with import_transformers(str(case.model)) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(case.model)
    from divgen_fairseq.integrations.transformers import generate
    from divgen_fairseq.integrations.transformers.prepacking import prepack_linear_layers

    prepack_linear_layers(model)

    def decode(sources: list[str], options: dict[str, Any]) -> list[str]:
        texts = [case.prefix + source for source in sources]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        options = {"repeat_control": 0, "num_beams": 4, "max_new_tokens": 200, **options}
        tokens = generate(model, tokenizer, **inputs, **options)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    return decode


def load_fairseq_decoder(model_directory: Path, is_unspaced: bool) -> Decoder:
    """Decode with beam 5 and length penalty 1.7.

    With `is_unspaced`, the rules see a synthetic target script: each subword is one Han character, with no
    word boundary. The outputs are still scored as English words.
    """
    from fairseq.models import BaseFairseqModel

    from divgen_fairseq.adapters.tasks.translation import DivgenTranslationConfig, DivgenTranslationTask

    hub = BaseFairseqModel.from_pretrained(
        str(model_directory),
        "checkpoint.pt",
        bpe="sentencepiece",
        sentencepiece_model=str(model_directory / "sentencepiece.model"),
        repeat_control=0,
    ).eval()
    generators: dict[str, Any] = {}  # reused, as by fairseq-generate, so that the lexicon stays cached

    def build_generator(options: dict[str, Any]) -> Any:
        values = {"beam": 5, "lenpen": 1.7, **options}
        rule_options = {key: value for key, value in options.items() if key.startswith("repeat")}
        task = DivgenTranslationTask(DivgenTranslationConfig(**rule_options), hub.src_dict, hub.tgt_dict)
        generator = task.build_generator(list(hub.models), argparse.Namespace(**values))
        if is_unspaced:
            symbols = tuple(chr(0x4E00 + index) for index in range(len(hub.tgt_dict)))
            vocabulary = replace(task.get_format().vocabulary, target_symbols=symbols)
            generator._task_format = replace(task.get_format(), vocabulary=vocabulary)
        return generator

    def decode(sources: list[str], options: dict[str, Any]) -> list[str]:
        if str(options) not in generators:
            generators[str(options)] = build_generator(options)
        tokens = list(map(hub.encode, sources))
        dataset = hub.task.build_dataset_for_inference(tokens, list(map(len, tokens)))
        sample = dataset.collater([dataset[index] for index in range(len(tokens))])
        results = generators[str(options)].generate(None, sample)
        return [hub.decode(results[row][0]["tokens"]) for row in sample["id"].argsort().tolist()]

    return decode


def parse_system(system: str) -> dict[str, Any]:
    """Return the options in a system's name. A value is a number if it begins with a digit."""
    pairs = [] if system == "baseline" else [pair.split("=") for pair in system.split(",")]
    return {key: json.loads(value) if value[0].isdigit() else value for key, value in pairs}


def iter_records(
    decode: Decoder, system: str, sources: list[str], batch_size: int
) -> Iterator[list[dict[str, Any]]]:
    """Decode `sources` in order of length, and yield each batch's outputs and CPU seconds."""
    options = parse_system(system)
    sources = sorted(sources, key=len)
    with ExitStack() as stack:
        for name in [name for name in options if name.isupper()]:
            stack.enter_context(mock.patch.object(translation, name, options.pop(name)))
        for start in range(0, len(sources), batch_size):
            batch, start_time = sources[start : start + batch_size], time.process_time()
            outputs = decode(batch, options)
            seconds = (time.process_time() - start_time) / len(batch)
            yield [
                {"source": source, "output": output, "seconds": seconds}
                for source, output in zip(batch, outputs, strict=True)
            ]


def read_cache(path: Path) -> dict[str, dict[str, Any]]:
    """Return the records in `path` by source, without one whose write was interrupted."""
    lines = path.read_text(encoding="utf-8").split("\n") if path.exists() else []
    return {record["source"]: record for record in map(json.loads, filter(lambda x: x[-1:] == "}", lines))}


def format_table(records: dict[str, list[dict[str, Any]]], references: list[str], tokenize: str) -> str:
    """Tabulate the first system's scores, and the changes of the others. Counts change in percent."""
    outputs = {system: [record["output"] for record in rows] for system, rows in records.items()}
    systems = {system: [lines] for system, lines in outputs.items()}
    comparison = Comparison(systems, [references], None, Settings(tokenize=tokenize))
    table = {system: [system] for system in outputs}
    for metric in select_metrics([*QUALITY_METRICS, *COUNT_METRICS], comparison.corpus):
        results = comparison.compute_results(metric)
        baseline_score = results[comparison.baseline].mean.value
        table[comparison.baseline].append(f"{baseline_score:.2f}")
        is_count = metric.name in COUNT_METRICS and baseline_score > 0
        scale, digits, unit = (100 / baseline_score, 1, "%") if is_count else (1, 2, "")
        for system in comparison.candidate_systems:
            change = results[system].difference
            value, low, high = (f"{scale * x:+.{digits}f}" for x in (change.value, change.low, change.high))
            table[system].append(f"{value}{unit} [{low}, {high}]")
    baseline_lines = outputs[comparison.baseline]
    words = [(Tokenizer13a()(line) if tokenize == "13a" else line).split() for line in baseline_lines]
    clean_indices = [index for index, line in enumerate(words) if len(set(line)) == len(line)]
    for system, lines in outputs.items():
        unchanged_count = sum(lines[index] == baseline_lines[index] for index in clean_indices)
        seconds = sum(record["seconds"] for record in records[system])
        table[system] += [f"{unchanged_count}/{len(clean_indices)}", f"{seconds:.1f}"]
    headers = ["System", *QUALITY_METRICS, *COUNT_METRICS, "Clean lines unchanged", "CPU seconds"]
    return tabulate(table.values(), headers, tablefmt="github", disable_numparse=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--work", type=Path, required=True, help="the cache; delete it after a code change")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th line")
    parser.add_argument("--batch-size", type=int, help="default: depends on the case")
    parser.add_argument("--systems", nargs="+", default=["baseline", "repeat_control=1"])
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    keep_freed_memory()
    case = CASES[args.case]
    batch_size = args.batch_size or case.batch_size
    sources, references = zip(*read_pairs(args.data, case.corpus, args.split)[:: args.stride], strict=True)
    args.work.mkdir(parents=True, exist_ok=True)
    decode, records = None, {}
    for system in args.systems:
        path = args.work / f"{args.case}.{args.split}.{batch_size}.{system}.jsonl"
        cache = read_cache(path)
        if missing_sources := [source for source in dict.fromkeys(sources) if source not in cache]:
            if decode is None and case.model:
                decode = load_transformers_decoder(case)
            elif decode is None:
                decode = load_fairseq_decoder(args.data / "model", args.case == "unspaced")
            for batch in iter_records(decode, system, missing_sources, batch_size):
                with path.open("a", encoding="utf-8") as file:
                    file.writelines(f"\n{json.dumps(record)}" for record in batch)
            cache = read_cache(path)
        records[system] = [cache[source] for source in sources]
    print(f"{args.case}, {args.split}, {len(sources)} lines")
    print(format_table(records, list(references), case.tokenize))


if __name__ == "__main__":
    main()
