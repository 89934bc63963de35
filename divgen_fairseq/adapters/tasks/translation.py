"""`divgen_translation`: fairseq's `translation` task with the plugin's search and `--eval-metrics`."""

from dataclasses import dataclass
from typing import Any

from fairseq.data import Dictionary
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from divgen_fairseq.adapters.data.dictionaries import FastDictionary
from divgen_fairseq.adapters.generation.config import DecodingConfig, parse_validation_options
from divgen_fairseq.adapters.generation.task_format import TaskFormat
from divgen_fairseq.adapters.tasks.base import DecodingTask
from divgen_fairseq.adapters.tasks.formats import get_task_format
from divgen_fairseq.adapters.tasks.validation import ValidationConfig
from divgen_fairseq.errors import InputError


@dataclass
class DivgenTranslationConfig(ValidationConfig, DecodingConfig, TranslationConfig):
    pass


@register_task("divgen_translation", dataclass=DivgenTranslationConfig)
class DivgenTranslationTask(DecodingTask, TranslationTask):
    cfg: DivgenTranslationConfig

    def __init__(self, cfg: DivgenTranslationConfig, src_dict: Dictionary, tgt_dict: Dictionary) -> None:
        super().__init__(cfg, src_dict, tgt_dict)
        get_task_format(self)  # shared by the copies that `from_pretrained` makes
        if cfg.eval_bleu and self._validation_metrics and "bleu" in self._validation_metrics.names:
            raise InputError("--eval-bleu and --eval-metrics would both log bleu. Remove --eval-bleu.")

    @classmethod
    def load_dictionary(cls, filename: str) -> Dictionary:
        return FastDictionary.load(filename)

    def get_format(self) -> TaskFormat:
        return get_task_format(self)

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        if self.cfg.eval_bleu and not from_checkpoint:
            parse_validation_options(self.cfg.eval_bleu_args)  # fairseq would ignore unknown options
        return super().build_model(cfg, from_checkpoint)
