"""The registry of logits processors, which gives every search the same ordered list."""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from divgen_fairseq.decoding.incremental.base import BeamReorder, IncrementalDecoder
from divgen_fairseq.decoding.processors.base import LogitsProcessor, OptionValues, apply_processors
from divgen_fairseq.decoding.processors.context import BatchContext

_PROCESSOR_CLASSES: list[type[LogitsProcessor]] = []


def register_processor[Processor: type[LogitsProcessor]](processor_class: Processor) -> Processor:
    """Register `processor_class`, which a module of this package defines. Use it as a class decorator.

    Raises:
        ValueError: Another processor has an option of the same name.
    """
    existing_names = {option.name for other in _PROCESSOR_CLASSES for option in other.options}
    for option in processor_class.options:
        if option.name in existing_names:
            raise ValueError(f"{processor_class.__name__} redefines the option {option.name}: rename it")
    _PROCESSOR_CLASSES.append(processor_class)
    return processor_class


@cache
def list_processor_classes() -> tuple[type[LogitsProcessor], ...]:
    """Import every module of this package, and return the registered classes in the order of `Stage`."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return tuple(sorted(_PROCESSOR_CLASSES, key=lambda cls: (cls.stage, cls.__name__)))


def list_available_classes(values: OptionValues) -> list[type[LogitsProcessor]]:
    """Return, in order, the classes that have all of their options in `values`."""
    return [cls for cls in list_processor_classes() if all(option.name in values for option in cls.options)]


def list_enabled_classes(values: OptionValues) -> list[type[LogitsProcessor]]:
    """Return, in order, the classes that the option `values` turn on."""
    return [cls for cls in list_available_classes(values) if cls.is_enabled(values)]


def build_processors(
    values: OptionValues, context: BatchContext, *, per_model: bool
) -> list[LogitsProcessor]:
    """Build the enabled processors for one batch, in order.

    Args:
        values: The option values.
        context: The batch.
        per_model: True for those that take one model's logits, and False for those that take the
            ensemble's log-probabilities.
    """
    return [
        cls.from_options(values, context)
        for cls in list_enabled_classes(values)
        if cls.stage.is_per_model == per_model
    ]


class ProcessedDecoder:
    """An `IncrementalDecoder` that applies per-model `processors` to the logits of `decoder`."""

    def __init__(self, decoder: IncrementalDecoder, processors: Sequence[LogitsProcessor]) -> None:
        self._decoder, self._processors = decoder, processors

    def compute_logits(self, tokens: Tensor) -> Tensor:
        return apply_processors(self._processors, tokens.flatten(0, 1), self._decoder.compute_logits(tokens))

    def reorder_state(self, reorder: BeamReorder) -> None:
        self._decoder.reorder_state(reorder)
        for processor in self._processors:
            processor.reorder_state(reorder)
