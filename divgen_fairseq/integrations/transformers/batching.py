"""Decodes a stream of lines in length-sorted batches, and returns the outputs in the order of the input."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.records import Record

_MAX_BATCH_LENGTH = 8192  # input tokens, including padding


class EncodedInput(NamedTuple):
    """One line, ready for a model."""

    group: tuple
    """The arguments of `generate` that depend on the line. All lines of a batch have the same."""
    length: int
    data: Any


class Output(NamedTuple):
    """The text for one line, and whether it stopped at the length limit."""

    text: str
    is_truncated: bool


class LineDecoder(Protocol):
    """A model and its settings."""

    def encode_line(self, line: str) -> EncodedInput:
        """Encode a line that is not blank, or raise `InputError`."""

    def decode_batch(self, inputs: list[EncodedInput]) -> list[Output]:
        """Generate for `inputs` of one group."""


def iter_outputs(
    decoder: LineDecoder, records: Iterable[Record], name: str, batch_size: int, buffer_size: int
) -> Iterator[tuple[int, Output]]:
    """Yield the line number and the output of each record. A blank line has an empty output.

    Args:
        decoder: The model.
        records: The input lines and their numbers.
        name: The input's name, for error messages.
        batch_size: The maximum number of lines in a batch.
        buffer_size: The number of lines to read and sort at a time.

    Raises:
        InputError: A line is invalid. The outputs of all earlier lines are yielded first.
    """
    buffer: list[tuple[int, EncodedInput | None]] = []
    try:
        for line_number, line in records:
            try:
                buffer.append((line_number, decoder.encode_line(line) if line.strip() else None))
            except InputError as error:
                raise InputError(f"{name}, line {line_number}: {error}") from error
            if len(buffer) == buffer_size:
                full_buffer, buffer = buffer, []
                yield from _decode_buffer(decoder, full_buffer, batch_size)
    except InputError:
        yield from _decode_buffer(decoder, buffer, batch_size)
        raise
    yield from _decode_buffer(decoder, buffer, batch_size)


def _decode_buffer(
    decoder: LineDecoder, buffer: list[tuple[int, EncodedInput | None]], batch_size: int
) -> Iterator[tuple[int, Output]]:
    inputs = {index: encoded for index, (_, encoded) in enumerate(buffer) if encoded is not None}
    outputs = [Output("", False)] * len(buffer)
    # The longest come first, so that a batch that is too large for the memory fails early.
    order = sorted(inputs, key=lambda index: (inputs[index].group, -inputs[index].length))
    for _, group in itertools.groupby(order, key=lambda index: inputs[index].group):
        for first_index in group:
            size = max(1, min(batch_size, _MAX_BATCH_LENGTH // inputs[first_index].length))
            indices = [first_index, *itertools.islice(group, size - 1)]  # noqa: B031
            for index, output in zip(
                indices, decoder.decode_batch([inputs[i] for i in indices]), strict=True
            ):
                outputs[index] = output
    for (line_number, _), output in zip(buffer, outputs, strict=True):
        yield line_number, output
