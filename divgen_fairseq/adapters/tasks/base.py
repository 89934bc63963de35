"""The base class of the plugin's tasks, which adds its generator and `--eval-metrics` to a fairseq task."""

from functools import partial
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask
from torch import Tensor

from divgen_fairseq.adapters.criterions.model_output import unwrap_model
from divgen_fairseq.adapters.generation.config import (
    parse_validation_options,
    validate_decoding_config,
)
from divgen_fairseq.adapters.generation.generator import DivgenGenerator, build_generator
from divgen_fairseq.adapters.generation.task_format import TaskFormat
from divgen_fairseq.adapters.tasks.validation import DecodedPairs, ValidationMetrics


class DecodingTask(FairseqTask):
    """A task that decodes with `DivgenGenerator`.

    Args:
        cfg: Has the fields of `DecodingConfig` and `ValidationConfig`, and `eval_bleu_args`.
        dictionaries: Passed to the fairseq task that the subclass also derives from.
    """

    def __init__(self, cfg: Any, *dictionaries: Dictionary) -> None:
        super().__init__(cfg, *dictionaries)
        validate_decoding_config(cfg)
        self._validation_metrics = ValidationMetrics(cfg) if cfg.eval_metrics else None
        self._validation_generators: dict[Any, DivgenGenerator] = {}

    def get_format(self) -> TaskFormat:
        """Return the format of the task's sequences."""
        raise NotImplementedError

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        if self._validation_metrics is None:
            return super().build_model(cfg, from_checkpoint)
        # The generator is built here, so that invalid options fail before the first epoch.
        search_options = parse_validation_options(self.cfg.eval_bleu_args)
        model = super().build_model(cfg, from_checkpoint)
        self._validation_generators[model] = self.build_generator([model], search_options)
        return model

    def build_generator(self, models: list, args: Any, *extra_args: Any, **kwargs: Any) -> Any:
        build = partial(super().build_generator, models, args, *extra_args, **kwargs)
        return build_generator(build, args, self.cfg, self.get_format())

    def valid_step(self, sample: dict, model: Any, criterion: Any) -> tuple[Tensor, Any, dict]:
        result = super().valid_step(sample, model, criterion)
        if self._validation_metrics is not None:
            self._validation_metrics.add_batch(self._decode_validation_batch(sample, unwrap_model(model)))
        return result

    def reduce_metrics(self, logging_outputs: list[dict], criterion: Any) -> None:
        super().reduce_metrics(logging_outputs, criterion)
        if self._validation_metrics is not None:
            self._validation_metrics.log_metrics()

    def _decode_validation_batch(self, sample: dict, model: Any) -> DecodedPairs:
        nbest_lists = self.inference_step(self._validation_generators[model], [model], sample)
        dictionary = self.target_dictionary
        return {
            sentence_id: (
                dictionary.string(hypotheses[0]["tokens"]),
                dictionary.string(utils.strip_pad(target, dictionary.pad()), escape_unk=True),
            )
            for sentence_id, hypotheses, target in zip(
                sample["id"].tolist(), nbest_lists, sample["target"], strict=True
            )
        }
