"""The sequence formats of the stock tasks that support the decoding flags, and of their subclasses."""

from typing import Any

from fairseq.data.audio.speech_to_text_dataset import SpeechToTextDataset
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from divgen_fairseq.adapters.generation.task_format import (
    InputType,
    TaskFormat,
    build_vocabulary_cache,
    find_tag_ids,
)
from divgen_fairseq.errors import InputError

STOCK_TASKS = {
    "translation": TranslationTask,
    "translation_multi_simple_epoch": TranslationMultiSimpleEpochTask,
    "translation_from_pretrained_bart": TranslationFromPretrainedBARTTask,
    "speech_to_text": SpeechToTextTask,
    "language_modeling": LanguageModelingTask,
}


def check_task_support(task_class: Any, option_name: str) -> None:
    """Raise `InputError` unless a task builds its generator as one of `STOCK_TASKS` does.

    Args:
        task_class: A fairseq task that is not one of the plugin's.
        option_name: The flag or keyword that requires support, for the error message.
    """
    base_classes = [base for base in STOCK_TASKS.values() if issubclass(task_class, base)]
    if not any(task_class.build_generator is base.build_generator for base in base_classes):
        reason = "builds its own generator" if base_classes else "has an unknown input format"
        raise InputError(
            f"{option_name} cannot apply to {task_class.__name__}, which {reason}. Remove it, or use one of "
            f"these tasks: {', '.join(STOCK_TASKS)}."
        )


def list_language_tags(task: Any) -> list[str]:
    """Return the symbols with which `task` selects a language."""
    if isinstance(task, TranslationFromPretrainedBARTTask):
        return [f"[{language}]" for language in task.langs]
    if isinstance(task, TranslationMultiSimpleEpochTask):
        style, specs = task.args.lang_tok_style, task.args.langtoks_specs
        return [get_lang_tok(language, style, spec) for language in task.langs for spec in specs]
    if isinstance(task, SpeechToTextTask):
        return list(filter(SpeechToTextDataset.is_lang_tag, task.target_dictionary.symbols))
    return []


def get_final_tag(task: TranslationFromPretrainedBARTTask) -> int:
    """Return the id of the target language's tag, with which mBART's decoder starts and ends."""
    return task.target_dictionary.index(f"[{task.cfg.target_lang}]")


def get_task_format(task: Any) -> TaskFormat:
    """Return the format of `task`, an instance of one of `STOCK_TASKS`. It is computed once."""
    if "divgen_format" not in vars(task):
        task.divgen_format = _build_task_format(task)
    return task.divgen_format


def _build_task_format(task: Any) -> TaskFormat:
    source, target, tags = task.source_dictionary, task.target_dictionary, list_language_tags(task)
    if isinstance(task, SpeechToTextTask | LanguageModelingTask):
        return TaskFormat(
            build_vocabulary_cache(target, target, joined=False),
            InputType.AUDIO if isinstance(task, SpeechToTextTask) else InputType.PROMPT,
            target_tags=find_tag_ids(target, tags),
        )
    cfg = task.args if isinstance(task, TranslationMultiSimpleEpochTask) else task.cfg
    is_mbart = isinstance(task, TranslationFromPretrainedBARTTask)
    generates_bos = is_mbart and getattr(cfg, "prepend_bos", False)
    final_tag = get_final_tag(task) if is_mbart else None
    return TaskFormat(
        build_vocabulary_cache(source, target, joined=source == target, final_tag=final_tag),
        left_pad_source=cfg.left_pad_source,
        source_tags=find_tag_ids(source, tags),
        target_tags=find_tag_ids(target, tags),
        generated_prefix=(target.bos(),) if generates_bos else (),
    )
