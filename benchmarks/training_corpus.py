"""The binarized corpus for the training benchmarks."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from divgen_fairseq.fileio.text import read_lines

# The source tokens and the target tokens.
Pair = tuple[list[str], list[str]]


@dataclass(frozen=True)
class Corpus:
    """A directory written by `fairseq-preprocess`, and its statistics. Token counts include EOS."""

    directory: Path
    vocab_size: int
    source_tokens_per_target_token: float
    validation_token_count: int


def read_pairs(source_path: Path, target_path: Path) -> list[Pair]:
    """Read the line-aligned files `source_path` and `target_path`, and split each line at whitespace."""
    line_pairs = zip(read_lines(source_path), read_lines(target_path), strict=True)
    return [(source.split(), target.split()) for source, target in line_pairs]


def generate_synthetic_pairs(pair_count: int = 60_000) -> list[Pair]:
    """Return `pair_count` pairs with Zipfian words and about the sentence lengths of TED talks."""
    rng = np.random.default_rng(0)
    target_lengths = rng.lognormal(2.85, 0.6, pair_count).clip(1, 150)
    source_lengths = target_lengths * rng.normal(0.97, 0.12, pair_count)
    lengths = np.stack([source_lengths, target_lengths], 1).clip(1, 175).astype(int)
    ranks = np.exp(rng.uniform(0, np.log(60_000), lengths.sum())).astype(int)
    sentences = [[f"w{rank}" for rank in chunk] for chunk in np.split(ranks, lengths.cumsum()[:-1])]
    return list(zip(sentences[::2], sentences[1::2], strict=True))


def concatenate_pairs(pairs: list[Pair], min_target_length: int) -> list[Pair]:
    """Concatenate consecutive `pairs` until each target has at least `min_target_length` tokens."""
    long_pairs: list[Pair] = [([], [])]
    for source, target in pairs:
        if len(long_pairs[-1][1]) >= min_target_length:
            long_pairs.append(([], []))
        long_pairs[-1][0].extend(source)
        long_pairs[-1][1].extend(target)
    return long_pairs


def binarize_pairs(pairs: list[Pair], vocab_size: int, directory: Path) -> Corpus:
    """Run `fairseq-preprocess` with a joined dictionary.

    Args:
        pairs: The training data. Up to 1,000 evenly spaced pairs are also the validation split.
        vocab_size: The exact dictionary size: the most frequent words, padded with unused symbols.
        directory: The output directory.
    """
    pairs = [pair for pair in pairs if max(map(len, pair)) < 400]
    # Stock fairseq may drop a last batch that is not a multiple of 8, and would then shuffle differently.
    pairs = pairs[: len(pairs) // 8 * 8]
    validation_pairs = pairs[:: max(len(pairs) // 1000, 1)][:1000]
    for split, split_pairs in (("train", pairs), ("valid", validation_pairs)):
        for side, sentences in zip(("src", "tgt"), zip(*split_pairs, strict=True), strict=True):
            text = "".join(" ".join(words) + "\n" for words in sentences)
            (directory / f"{split}.{side}").write_text(text, encoding="utf-8")
    flags = (
        "-s src -t tgt --joined-dictionary --trainpref train --validpref valid --destdir bin "
        f"--nwordssrc {vocab_size} --padding-factor {vocab_size}"
    )
    command = [sys.executable, "-m", "fairseq_cli.preprocess", *flags.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    source_token_count, target_token_count = (sum(len(pair[side]) + 1 for pair in pairs) for side in (0, 1))
    validation_token_count = sum(len(target) + 1 for _, target in validation_pairs)
    return Corpus(
        directory / "bin", vocab_size, source_token_count / target_token_count, validation_token_count
    )
