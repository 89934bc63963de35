"""Patches for n-gram blocking, sharded generation and the input of `fairseq-interactive`."""

import logging
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.ngram_repeat_block import NGramRepeatBlock
from fairseq.tasks import FairseqTask
from torch import Tensor

from divgen_fairseq.adapters.compat import find_command_module, wrap_attribute
from divgen_fairseq.adapters.compat.data import SentenceTooLongError
from divgen_fairseq.adapters.options import check_number
from divgen_fairseq.adapters.tasks.source_normalization import build_source_normalizer
from divgen_fairseq.decoding.processors.ngram_blocking import block_repeated_ngrams
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.text import STDIN, get_display_name, iter_lines


def _block_ngrams(
    self: NGramRepeatBlock, tokens: Tensor, lprobs: Tensor, bsz: int, beam_size: int, step: int
) -> Tensor:
    """Replace `NGramRepeatBlock.forward` on every device.

    Without its CUDA extension, upstream's `--no-repeat-ngram-size` blocks nothing, because it reads the
    padded end of the token buffer. The extension differs too: at size 1 it bans EOS.
    """
    return block_repeated_ngrams(lprobs, tokens[:, : step + 1], self.no_repeat_ngram_size)


def _generate_shard(main: Any, cfg: Any) -> Any:
    """Decode one shard. Upstream ignores `--num-shards` and `--shard-id`, and decodes the entire split."""
    if isinstance(cfg, Namespace):
        cfg = convert_namespace_to_omegaconf(cfg)
    shard_count, shard_id = cfg.dataset.num_shards, cfg.dataset.shard_id
    check_number("--num-shards", shard_count, at_least=1)
    check_number("--shard-id", shard_id, below=shard_count)
    if shard_count == 1:
        return main(cfg)

    # fairseq divides the batches by rank and world size.
    distributed_config = cfg.distributed_training
    distributed_config.distributed_rank += shard_id * distributed_config.distributed_world_size
    distributed_config.distributed_world_size *= shard_count
    if cfg.common_eval.results_path is None:
        return _run_allowing_empty_shard(main, cfg)

    # Under fairseq's file name, the shards would overwrite each other's results.
    directory = Path(cfg.common_eval.results_path)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"generate-{cfg.dataset.gen_subset}.shard{shard_id}.txt"
    cfg.common_eval.results_path = None
    with path.open("w", buffering=1, encoding="utf-8") as output_file, redirect_stdout(output_file):
        return _run_allowing_empty_shard(main, cfg)


def _run_allowing_empty_shard(main: Any, cfg: Any) -> Any:
    try:
        return main(cfg)
    except ZeroDivisionError as error:  # fairseq divides by the decoding time for its summary
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_locals.get("num_sentences") != 0:
            raise
        logging.getLogger("fairseq_cli.generate").info(
            f"Translated 0 sentences (0 tokens): the split has no batch for --shard-id {cfg.dataset.shard_id}"
        )
        return None


class _InteractiveInput:
    """The input reader of `fairseq-interactive`, which tracks the line number of the current buffer."""

    def __init__(self) -> None:
        self._display_name, self._first_line_number = "", 1

    def read_buffers(self, buffered_read: Any, path: str, buffer_size: int) -> Iterator[list[str]]:
        """Yield the input in lists of `buffer_size` lines, decoded as the `divgen` commands decode text.

        Upstream reads a byte-order mark as part of a word, crashes on other encodings than UTF-8, and under
        `--input` splits a line at a lone carriage return.
        """
        self._display_name, self._first_line_number = get_display_name(path), 1
        lines = map(str.strip, iter_lines(path))
        buffers = iter(lambda: list(islice(lines, buffer_size)), [])
        # At a terminal, an invalid byte should not end the session.
        for buffer in buffered_read(path, buffer_size) if path == STDIN and sys.stdin.isatty() else buffers:
            yield buffer
            self._first_line_number += len(buffer)

    def make_batches(
        self, make_batches: Any, lines: list[str], cfg: Any, *args: Any, **kwargs: Any
    ) -> Iterator[Any]:
        """Reject `--num-shards`, and report a line that is too long by its line number.

        Upstream ignores the flag, and reports the line's index within the buffer.
        """
        if cfg.dataset.num_shards != 1:
            raise InputError(
                "--num-shards is for fairseq-generate: split the input of fairseq-interactive instead"
            )
        try:
            yield from make_batches(lines, cfg, *args, **kwargs)
        except SentenceTooLongError as error:
            if not self._display_name:  # a script may pass lines that `read_buffers` did not read
                raise
            line_number = self._first_line_number + error.index
            raise InputError(f"{self._display_name}, line {line_number}: {error.description}") from None


def _record_tokenizer(build_tokenizer: Any, task: FairseqTask, *args: Any, **kwargs: Any) -> Any:
    tokenizer = build_tokenizer(task, *args, **kwargs)
    task.divgen_has_tokenizer = tokenizer is not None
    return tokenizer


def _get_normalizer(task: FairseqTask, has_tokenizer: bool) -> Callable[[str], str]:
    normalizers = vars(task).setdefault("divgen_source_normalizers", {})
    if has_tokenizer not in normalizers:
        normalizers[has_tokenizer] = build_source_normalizer(task, has_tokenizer)
    return normalizers[has_tokenizer]


def _encode_normalized_lines(encode: Any, task: FairseqTask, lines: list[str], encode_fn: Any) -> Any:
    """Normalize input like the training text. Upstream's `fairseq-interactive` skips that step."""
    normalize = _get_normalizer(task, getattr(task, "divgen_has_tokenizer", False))
    return encode(task, list(map(normalize, lines)), encode_fn)


def _encode_normalized_sentence(encode: Any, hub: GeneratorHubInterface, sentence: str) -> Any:
    """Normalize input like the training text. Upstream's `from_pretrained` skips that step."""
    return encode(hub, _get_normalizer(hub.task, hub.tokenizer is not None)(sentence))


def install_patches() -> None:
    NGramRepeatBlock.forward = _block_ngrams
    if command := find_command_module("fairseq_cli.generate"):
        wrap_attribute(command, "main", _generate_shard)
    if command := find_command_module("fairseq_cli.interactive"):
        interactive_input = _InteractiveInput()
        wrap_attribute(command, "buffered_read", interactive_input.read_buffers)
        wrap_attribute(command, "make_batches", interactive_input.make_batches)
    wrap_attribute(FairseqTask, "build_tokenizer", _record_tokenizer)
    wrap_attribute(FairseqTask, "get_interactive_tokens_and_lengths", _encode_normalized_lines)
    wrap_attribute(GeneratorHubInterface, "encode", _encode_normalized_sentence)
