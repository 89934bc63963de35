"""A corpus in which the last response must be copied from one of two earlier turns, chosen by its context.

Example: y=7 / ok ok / x=2 / ok ok / y? / 7
"""

import json
import random
from itertools import cycle

from tests.support.divgen import run_divgen, write_lines

VALUES_BY_KEY = {"x": "1234", "y": "5678"}


def _sample_record(rng):
    assignments = [(key, rng.choice(VALUES_BY_KEY[key])) for key in rng.sample(list(VALUES_BY_KEY), 2)]
    lookup_key, response = rng.choice(assignments)
    history = [turn for key, value in assignments for turn in (f"{key}={value}", "ok ok")]
    turns = [*history, f"{lookup_key}?", response]
    roles = cycle(["user", "assistant"])  # With roles, only the second speaker's turns are responses.
    return json.dumps([{"role": next(roles), "content": turn} for turn in turns])


def write_text(directory):
    """Write train.jsonl, valid.jsonl and test.jsonl to `directory`, and return it."""
    rng = random.Random(0)
    for split, dialogue_count in {"train": 512, "valid": 24, "test": 48}.items():
        write_lines(directory / f"{split}.jsonl", [_sample_record(rng) for _ in range(dialogue_count)])
    return directory


def prepare_dataset(text_directory, output_directory):
    """Run `divgen prepare dialogue` on the result of `write_text`, and return `output_directory`."""
    run_divgen("prepare dialogue", text_directory, "--keep-leaks --vocab-size 320 --out", output_directory)
    return output_directory
