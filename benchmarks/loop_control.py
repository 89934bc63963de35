"""Measure the loop penalty against transformers' own remedies, greedily. An interrupted run resumes.

    python benchmarks/loop_control.py DATA CASE --work DIR [--split valid] [--count N] [--systems ...]

DATA holds summaries/news.jsonl.gz and flores200/devtest.{en,de}.gz. `speech` needs espeak-ng. A system is
`baseline`, or KEY=VALUE pairs joined by commas. A key is a keyword of `generate`, or a constant of
`LoopPenalty`. The case `replay` runs no model: it counts the human texts in which a token has a penalty.
"""

import argparse
import io
import json
import random
import re
import subprocess
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import sacrebleu
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from scipy.stats import binomtest
from tabulate import tabulate

from divgen_fairseq.decoding.repeat_penalties import loop
from divgen_fairseq.fileio.text import read_lines
from divgen_fairseq.kernels.allocator import keep_freed_memory
from divgen_fairseq.metrics import detect_loops
from divgen_fairseq.tokenization.pretrained import import_transformers

TOPICS = (  # noqa: SIM905
    "the ocean, a library, bicycles, the weather, a bakery, chess, trains, a hospital, gardening, the moon, "
    "football, coffee, a museum, volcanoes, jazz, a bank, camping, bees, airports, a school, cats, bridges"
).split(", ")
# Half ask for prose, and half for output that is repetitive by design.
CHAT_TEMPLATES = (
    ("prose", "Write a story about {}."),
    ("structured", "Write a Python class that models {}, with getters and setters."),
    ("prose", "Write a song about {}."),
    ("structured", "Make a Markdown table about {} with 4 columns and 6 rows."),
    ("prose", "Schreibe einen Aufsatz zum Thema: {}."),
    ("structured", "Give a numbered list of 15 short facts about {}."),
    ("prose", "Pretend that you are a pirate, and talk at length about {}."),
    ("structured", 'Copy this text exactly: "We like {0}. We like {0}. Yes, we like {0}, and so do you."'),
)
# The kind, the language, espeak-ng's words per minute, and the ratio of noise to signal.
SPEECH_CONDITIONS = (
    ("clean", "en", 160, 0),
    ("noisy", "en", 200, 1),
    ("fast", "en", 400, 0),
    ("German", "de", 175, 0),
)
SUMMARY_PREFIX = "Write highlights for this article: "
REPLAY_LENGTH = 200  # tokens


class Example(NamedTuple):
    kind: str
    text: str
    reference: str | None = None


class Case(NamedTuple):
    model: str
    model_class: str
    max_new_tokens: int
    batch_size: int
    valid_count: int
    test_count: int
    suppress_tokens: tuple[int, ...] = ()


CASES = {
    "summaries": Case("google/flan-t5-small", "AutoModelForSeq2SeqLM", 100, 16, 29, 32),
    "continuation": Case("distilbert/distilgpt2", "AutoModelForCausalLM", 80, 32, 32, 32),
    # Without its two newline tokens, on which most of its continuations loop.
    "paragraph": Case("distilbert/distilgpt2", "AutoModelForCausalLM", 64, 32, 32, 64, (198, 628)),
    "chat": Case("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 128, 24, 24, 24),
    "speech": Case("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", 128, 8, 24, 40),
}


def read_articles(data_directory: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, read_lines(data_directory / "summaries/news.jsonl.gz")))


def list_examples(data_directory: Path, case_name: str) -> list[Example]:
    """Return the validation examples, followed by the test examples."""
    if case_name == "summaries":
        return [
            Example("", SUMMARY_PREFIX + " ".join(record["article"].split()), record["summaries"][0])
            for record in read_articles(data_directory)
        ]
    if case_name == "chat":
        return [
            Example(kind, template.format(topic)) for topic in TOPICS for kind, template in CHAT_TEMPLATES
        ]
    sentences = {
        code: read_lines(data_directory / f"flores200/devtest.{code}.gz")[::5] for code in ("en", "de")
    }
    if case_name in ("continuation", "paragraph"):
        return [Example("", " ".join(sentence.split()[:10])) for sentence in sentences["en"]]
    examples = []
    for index in range(len(sentences["en"])):
        kind, language, *_ = SPEECH_CONDITIONS[index % len(SPEECH_CONDITIONS)]
        examples.append(Example(kind, sentences[language][index], sentences["en"][index]))
    return examples


def synthesize_speech(example: Example) -> np.ndarray:
    """Return the text as 16 kHz audio, under the condition that the example's kind names."""
    _, language, speed, noise_ratio = next(row for row in SPEECH_CONDITIONS if row[0] == example.kind)
    command = ["espeak-ng", "-v", language, "-s", str(speed), "--stdout"]
    result = subprocess.run(command, input=example.text.encode(), capture_output=True, check=True)
    with warnings.catch_warnings(action="ignore"):  # a piped header has no length
        rate, samples = wavfile.read(io.BytesIO(result.stdout))
    samples = resample_poly(samples / 2**15, 16000, rate)
    return samples + noise_ratio * samples.std() * np.random.default_rng(0).standard_normal(len(samples))


@cache
def load_model(case: Case) -> tuple[Any, Any]:
    """Return the model, and its tokenizer or processor."""
    with import_transformers(case.model) as transformers:
        transformers.logging.set_verbosity_error()
        model = getattr(transformers, case.model_class).from_pretrained(case.model, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(case.model)
    from divgen_fairseq.integrations.transformers.prepacking import prepack_linear_layers

    prepack_linear_layers(model)
    return model, processor


@torch.no_grad()
def build_inputs(case_name: str, examples: list[Example], encoder_path: Path) -> dict[str, Any]:
    """Return the arguments of `generate`. The encoder's output is the same for all systems, and is cached."""
    from transformers.modeling_outputs import BaseModelOutput

    model, processor = load_model(CASES[case_name])
    texts = [example.text for example in examples]
    if case_name == "speech":
        inputs = processor(list(map(synthesize_speech, examples)), sampling_rate=16000, return_tensors="pt")
    elif case_name == "summaries":
        inputs = processor(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
    else:
        processor.pad_token = processor.eos_token
        if case_name == "chat":
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = processor.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        return dict(processor(texts, padding=True, padding_side="left", return_tensors="pt"))
    if not encoder_path.exists():
        torch.save(model.get_encoder()(**inputs).last_hidden_state, encoder_path.with_suffix(".part"))
        encoder_path.with_suffix(".part").replace(encoder_path)
    inputs = {"language": "en"} if case_name == "speech" else inputs
    return {**inputs, "encoder_outputs": BaseModelOutput(torch.load(encoder_path))}


def patch_constants(system: str, stack: ExitStack) -> dict[str, Any]:
    """Set the constants in a system's name, and return its other options."""
    pairs = [] if system == "baseline" else [pair.split("=") for pair in system.split(",")]
    options = {key: json.loads(value) if value[0].isdigit() else value for key, value in pairs}
    for name in [name for name in options if name.isupper()]:
        stack.enter_context(mock.patch.object(loop, name, options.pop(name)))
    return options


def decode_batch(case: Case, inputs: dict[str, Any], system: str) -> list[str]:
    model, processor = load_model(case)
    from divgen_fairseq.integrations.transformers import generate

    with ExitStack() as stack:
        options = {"repeat_control": 0, "max_new_tokens": case.max_new_tokens} | patch_constants(
            system, stack
        )
        if case.suppress_tokens:
            options["suppress_tokens"] = list(case.suppress_tokens)
        tokens = generate(model, processor, **inputs, **options)
    prompt_length = 0 if model.config.is_encoder_decoder else inputs["input_ids"].size(1)
    return processor.batch_decode(tokens[:, prompt_length:], skip_special_tokens=True)


def decode_examples(args: argparse.Namespace, examples: list[Example], system: str) -> list[str]:
    """Return a system's outputs, with one cache file for each batch."""
    case, outputs = CASES[args.case], []
    for start in range(0, len(examples), case.batch_size):
        batch = examples[start : start + case.batch_size]
        stem = f"{args.case}.{args.split}.{start}-{start + len(batch)}"
        path = args.work / f"{stem}.{system}.json"
        if not path.exists():
            load_model(case)
            inputs = build_inputs(args.case, batch, args.work / f"{stem}.pt")
            path.with_suffix(".part").write_text(json.dumps(decode_batch(case, inputs, system)))
            path.with_suffix(".part").replace(path)
        outputs += json.loads(path.read_text())
    return outputs


def flag_loops(outputs: list[str]) -> np.ndarray:
    """Return which outputs `detect_loops` flags, or end in a run of newlines, which it ignores."""
    return np.array([bool(detect_loops([output])) or output.endswith("\n" * 16) for output in outputs])


def format_fraction(count: int, total: int) -> str:
    """Format a fraction with its 95% Wilson interval, in percent."""
    if not total:
        return ""
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return f"{count}/{total} = {count / total:.0%} [{100 * low:.0f}, {100 * high:.0f}]"


def compute_repeated_ngram_rate(outputs: list[str]) -> float:
    """Return the percentage of word 4-grams that repeat an earlier one of the same output."""
    rows = [list(zip(*(output.split()[start:] for start in range(4)), strict=False)) for output in outputs]
    return 100 - 100 * sum(len(set(row)) for row in rows) / max(sum(map(len, rows)), 1)


def format_table(outputs: dict[str, list[str]], examples: list[Example]) -> str:
    """Compare each system with the first, on all examples and on each kind."""
    table = []
    for kind in dict.fromkeys(["", *(example.kind for example in examples)]):
        indices = [index for index, example in enumerate(examples) if kind in ("", example.kind)]
        subsets = {system: [lines[index] for index in indices] for system, lines in outputs.items()}
        baseline_lines = next(iter(subsets.values()))
        references, was_loop = [examples[index].reference for index in indices], flag_loops(baseline_lines)
        for system, lines in subsets.items():
            is_loop, is_same = flag_loops(lines), np.array(lines) == np.array(baseline_lines)
            table.append(
                [
                    f"{kind} {system}",
                    f"{is_loop.sum()}/{len(lines)}",
                    format_fraction(int((was_loop & ~is_loop).sum()), int(was_loop.sum())),
                    format_fraction(int((~was_loop & is_same).sum()), int((~was_loop).sum())),
                    f"{compute_repeated_ngram_rate(lines):.1f}",
                    f"{np.mean([len(line.split()) for line in lines]):.0f}",
                    f"{sacrebleu.corpus_chrf(lines, [references]).score:.1f}" if references[0] else "",
                ]
            )
    headers = ["System", "Looping", "Loops ended", "Others unchanged", "Repeated 4-grams, %", "Words", "chrF"]
    return tabulate(table, headers, tablefmt="github", disable_numparse=True)


def iter_human_texts(data_directory: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield news articles, Python's standard library, and the lists and tables of installed READMEs."""
    yield "news", [record["article"] for record in read_articles(data_directory)]
    library = Path(sysconfig.get_path("stdlib"))
    sources = [path.read_text(errors="replace") for path in sorted(library.glob("*.py"))]
    yield "code", [text for source in sources for text in re.findall(r"(?s)\nclass .{1500}", source)]
    paths = sorted(Path(sysconfig.get_path("purelib")).glob("*.dist-info/METADATA"))
    readmes = "\n".join(path.read_text(errors="replace") for path in paths)
    yield "lists and tables", re.findall(r"(?m)(?:^(?:[-*|]|\d+\.) .*\n){5,}", readmes)


def find_penalized_texts(case: Case, texts: list[str]) -> list[str]:
    """Return the texts with a token that has a penalty when it is the most probable one."""
    model, tokenizer = load_model(case)
    from divgen_fairseq.integrations.transformers import RepeatControlLogitsProcessor

    tokens = tokenizer(texts, padding=True, truncation=True, max_length=REPLAY_LENGTH, return_tensors="pt")
    processor = RepeatControlLogitsProcessor(model, tokenizer, num_beams=1)
    is_penalized = torch.zeros(len(texts), dtype=torch.bool)
    for index, column in enumerate(tokens.input_ids.split(1, 1)):
        scores = torch.zeros(len(texts), len(tokenizer)).scatter_(1, column, 1)
        scores = processor(tokens.input_ids[:, :index], scores).gather(1, column)[:, 0]
        is_penalized |= (scores < 1) & tokens.attention_mask[:, index].bool()
    return [text for text, flag in zip(texts, is_penalized.tolist(), strict=True) if flag]


def print_replay(args: argparse.Namespace) -> None:
    for kind, texts in iter_human_texts(args.data):
        random.Random(0).shuffle(texts)
        split_index = len(texts) // 3
        texts = (texts[:split_index] if args.split == "valid" else texts[split_index:])[: args.count or 100]
        penalized_texts = find_penalized_texts(CASES["chat"], texts)
        print(f"{kind}: no penalty in {format_fraction(len(texts) - len(penalized_texts), len(texts))}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("case", choices=[*CASES, "replay"])
    parser.add_argument("--work", type=Path, required=True, help="the cache; delete it after a code change")
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    parser.add_argument("--count", type=int, help="the number of examples; default: depends on the case")
    parser.add_argument("--systems", nargs="+", default=["baseline", "repeat_control=1"])
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    keep_freed_memory()
    if args.case == "replay":
        print_replay(args)
        return
    case, examples = CASES[args.case], list_examples(args.data, args.case)
    if args.split == "valid":
        examples = examples[: case.valid_count][: args.count]
    else:
        examples = examples[case.valid_count :][: args.count or case.test_count]
    args.work.mkdir(parents=True, exist_ok=True)
    outputs = {system: decode_examples(args, examples, system) for system in args.systems}
    print(f"{args.case}, {args.split}")
    print(format_table(outputs, examples))


if __name__ == "__main__":
    main()
