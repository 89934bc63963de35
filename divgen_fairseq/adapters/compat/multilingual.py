"""Patches for `translation_from_pretrained_bart` and `translation_multi_simple_epoch`."""

from functools import partial
from typing import Any

import torch
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models.bart.hub_interface import BARTHubInterface
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from torch import Tensor

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.adapters.generation.task_format import find_tag_ids
from divgen_fairseq.adapters.tasks.formats import get_final_tag, list_language_tags
from divgen_fairseq.errors import InputError


def _initialize_mbart_task(initialize: Any, task: Any, args: Any, *dictionaries: Any) -> None:
    """Set `task.args`, which upstream reads but never sets, and validate the languages.

    Upstream would use the unknown-word token as the tag of a language that is not in `--langs`.
    """
    if not args.langs:
        raise InputError(
            "translation_from_pretrained_bart requires --langs. Pass the languages of pretraining."
        )
    initialize(task, args, *dictionaries)
    task.args = args
    for language, dictionary in ((args.source_lang, task.src_dict), (args.target_lang, task.tgt_dict)):
        if f"[{language}]" not in dictionary:
            raise InputError(
                f"--langs does not contain {language}. Pass the languages of pretraining, in order."
            )


def _build_mbart_generator(
    build_generator: Any,
    task: Any,
    models: list,
    args: Any,
    extra_gen_cls_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Apply all search options. Upstream ignores `--sampling`, `--lm-path` and those of other searches."""
    if getattr(args, "score_reference", False):
        return build_generator(task, models, args)
    eos = get_final_tag(task)
    generator_kwargs = {**(extra_gen_cls_kwargs or {}), "eos": eos}
    generator = FairseqTask.build_generator(
        task, models, args, extra_gen_cls_kwargs=generator_kwargs, **kwargs
    )
    generator.search.eos = eos  # --match-source-len and --constraints read it
    return generator


def _build_mbart_inference_dataset(
    build_dataset: Any, task: Any, sources: list[Tensor], lengths: Any, constraints: Tensor | None = None
) -> Any:
    """Format raw input like binarized data. Upstream ignores `--prepend-bos`, and omits the tag's length."""
    if getattr(task.args, "prepend_bos", False):
        sources = [
            torch.cat([source.new_tensor([task.source_dictionary.bos()]), source]) for source in sources
        ]
    return build_dataset(task, sources, [len(source) + 1 for source in sources], constraints)


def _call_generic_hub_method(name: str, method: Any, hub: BARTHubInterface, *args: Any, **kwargs: Any) -> Any:
    """Bypass BART's interface for mBART. It would append the source tag twice, and force BOS."""
    if isinstance(hub.task, TranslationFromPretrainedBARTTask):
        method = getattr(GeneratorHubInterface, name)
    return method(hub, *args, **kwargs)


def _build_multilingual_generator(
    build_generator: Any, task: Any, models: list, args: Any, *extra_args: Any, **kwargs: Any
) -> Any:
    """Accept `prefix_allowed_tokens_fn`. `from_pretrained` always passes it, so upstream crashes."""
    if kwargs.pop("prefix_allowed_tokens_fn", None) is not None:
        raise InputError(
            "translation_multi_simple_epoch does not support prefix_allowed_tokens_fn. Remove it."
        )
    return build_generator(task, models, args, *extra_args, **kwargs)


def _encode_with_languages(binarize: Any, hub: GeneratorHubInterface, sentence: str) -> Tensor:
    """Require the language pair in `from_pretrained`. Upstream would omit the tags, or crash."""
    task = hub.task
    if (
        isinstance(task, TranslationMultiSimpleEpochTask)
        and task.training
        and any(task.args.langtoks["main"])
    ):
        raise InputError(
            "this model needs language tags. Pass source_lang and target_lang to from_pretrained."
        )
    return binarize(hub, sentence)


def _decode_without_tags(decode: Any, hub: GeneratorHubInterface, tokens: Tensor) -> str:
    """Remove language tags from the text that `from_pretrained` returns, as the commands do."""
    if tags := list_language_tags(hub.task):
        tokens = torch.as_tensor(tokens)
        tokens = tokens[~torch.isin(tokens, tokens.new_tensor([*find_tag_ids(hub.tgt_dict, tags)]))]
    return decode(hub, tokens)


def install_patches() -> None:
    mbart_task = TranslationFromPretrainedBARTTask
    wrap_attribute(mbart_task, "__init__", _initialize_mbart_task)
    wrap_attribute(mbart_task, "build_generator", _build_mbart_generator)
    wrap_attribute(mbart_task, "build_dataset_for_inference", _build_mbart_inference_dataset)
    for name in ("encode", "decode", "generate"):
        wrap_attribute(BARTHubInterface, name, partial(_call_generic_hub_method, name))
    wrap_attribute(TranslationMultiSimpleEpochTask, "build_generator", _build_multilingual_generator)
    wrap_attribute(GeneratorHubInterface, "binarize", _encode_with_languages)
    wrap_attribute(GeneratorHubInterface, "decode", _decode_without_tags)
