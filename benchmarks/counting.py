"""Time the counting of training targets for ITF, on synthetic sentences of 25 tokens.

python -m benchmarks.counting [PAIR_COUNT]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from divgen_fairseq.adapters.criterions.token_counts import count_split_tokens

SENTENCE_LENGTH, VOCAB_SIZE = 25, 31_000


def main(pair_count: int) -> None:
    dictionary = Dictionary()
    for token_id in range(VOCAB_SIZE - len(dictionary)):
        dictionary.add_symbol(str(token_id))
    with tempfile.TemporaryDirectory() as data_directory:
        prefix = str(Path(data_directory) / "train.a-b")
        np.random.default_rng(0).integers(
            4, VOCAB_SIZE, pair_count * SENTENCE_LENGTH, dtype=np.uint16
        ).tofile(f"{prefix}.b.bin")
        with MMapIndexedDataset.Index.writer(f"{prefix}.b.idx", np.uint16) as index:
            index.write([SENTENCE_LENGTH] * pair_count)
        for suffix in ("bin", "idx"):
            Path(f"{prefix}.a.{suffix}").symlink_to(f"{prefix}.b.{suffix}")
        config = TranslationConfig(
            data=data_directory,
            source_lang="a",
            target_lang="b",
            dataset_impl="mmap",
            required_seq_len_multiple=1,
        )
        task = TranslationTask(config, dictionary, dictionary)
        task.load_dataset("train")
        start_time = time.perf_counter()
        token_count = count_split_tokens(task, "train").sum()
        print(
            f"{pair_count:,} pairs, {token_count:,} target tokens: {time.perf_counter() - start_time:.2f} s"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5_000_000)
