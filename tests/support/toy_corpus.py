"""A word-for-word translation task, small enough to learn in seconds."""

import random

# 13 test sentences leave a last batch whose size is not a multiple of 8.
SIZES = {"train": 256, "valid": 16, "test": 13}
# Unequal, so that swapping the two dictionaries fails a test.
SOURCE_VOCAB_SIZE, TARGET_VOCAB_SIZE = 20, 12


def write_text(directory):
    """Write `train|valid|test.src|tgt`. Frequencies are skewed, so that ITF weights differ."""
    generator = random.Random(0)
    frequencies = [1 / (rank + 3) for rank in range(SOURCE_VOCAB_SIZE)]
    for split, size in SIZES.items():
        lengths = [generator.randint(2, 6) for _ in range(size)]
        sentences = [generator.choices(range(SOURCE_VOCAB_SIZE), frequencies, k=length) for length in lengths]
        for side, vocab_size in (("src", SOURCE_VOCAB_SIZE), ("tgt", TARGET_VOCAB_SIZE)):
            lines = [
                " ".join(f"{side[0]}{word % vocab_size}" for word in sentence) + "\n"
                for sentence in sentences
            ]
            (directory / f"{split}.{side}").write_text("".join(lines))
    return directory


def binarize_corpus(commands, text, destination, *arguments):
    prefixes = [word for split in SIZES for word in (f"--{split}pref", text / split)]
    commands.run("preprocess", "-s src -t tgt --destdir", destination, *prefixes, *arguments)
    return destination
