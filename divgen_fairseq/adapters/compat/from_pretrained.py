"""`from_pretrained` and its `translate`, `sample` and `generate` silently ignore many decoding options.

An option passed to `from_pretrained` is the default for every call, and one passed to a call overrides it.
"""

import copy
from dataclasses import fields
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import GenerationConfig
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models.speech_to_text.hub_interface import S2THubInterface
from omegaconf import open_dict

from divgen_fairseq.adapters.compat import wrap_attribute
from divgen_fairseq.adapters.generation.config import OPTION_NAMES
from divgen_fairseq.adapters.tasks.base import DecodingTask
from divgen_fairseq.adapters.tasks.dialogue import DivgenDialogueTask
from divgen_fairseq.adapters.tasks.formats import STOCK_TASKS
from divgen_fairseq.adapters.tasks.reconfiguration import TASK_OPTIONS, configure_task, convert_task
from divgen_fairseq.errors import InputError

_OPTIONS = (TASK_OPTIONS | {field.name for field in fields(GenerationConfig)}) - {"_name"}
_CALL_PARAMETERS = ("verbose", "skip_invalid_size_inputs", "inference_step_args", "prefix_allowed_tokens_fn")
# fairseq reads these once, when it prepares a model for inference.
_MODEL_OPTIONS = ("retain_dropout", "retain_dropout_modules", "print_alignment")
_COMMAND_ONLY_OPTIONS = {
    "prefix_size": "requires references: pass inference_step_args={'prefix_tokens': ...} instead",
    "replace_unk": "is applied by fairseq-generate and fairseq-interactive only: use one of them",
}


def _load_with_options(
    load: Any, filenames: Any, arg_overrides: Any = None, task: Any = None, *args: Any, **kwargs: Any
) -> Any:
    models, cfg, loaded_task = load(filenames, arg_overrides, task, *args, **kwargs)
    if task is None and arg_overrides and loaded_task is not None:
        overrides = {**arg_overrides, **(arg_overrides.get("generation_args") or {})}
        options = {name: value for name, value in overrides.items() if name in _OPTIONS}
        if overrides.get("task") in ("divgen_translation", "divgen_dialogue"):
            converted_task = convert_task(loaded_task, overrides["task"])
            loaded_task = configure_task(converted_task, _get_task_options(options))
        loaded_task.divgen_load_options = options
    return models, cfg, loaded_task


def _get_task_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in TASK_OPTIONS}


def _get_load_options(hub: GeneratorHubInterface) -> dict[str, Any]:
    return getattr(hub.task, "divgen_load_options", {})


def _initialize_with_options(initialize: Any, hub: GeneratorHubInterface, *args: Any, **kwargs: Any) -> None:
    initialize(hub, *args, **kwargs)
    if task_options := _get_task_options(_get_load_options(hub)):
        hub.task = configure_task(hub.task, task_options)  # reports an invalid option before the first call
    if isinstance(hub.task, DivgenDialogueTask):
        hub.bpe = None  # its dictionary applies the subword model


def _initialize_speech_interface(
    initialize: Any, hub: S2THubInterface, cfg: Any, task: Any, model: torch.nn.Module
) -> None:
    """Pass the options of `from_pretrained` to the only generator, which this interface builds here."""
    options = _get_task_options(getattr(task, "divgen_load_options", {}))
    configure_task(task, options)
    with open_dict(cfg.generation):
        cfg.generation.update(options)
    initialize(hub, cfg, task, model)


def _call_with_loaded_beam(method: Any, hub: Any, sentences: Any, *args: Any, **kwargs: Any) -> Any:
    """Pass the `beam` of `from_pretrained`, which the default of the method's parameter would override."""
    if not args and "beam" in _get_load_options(hub):
        kwargs.setdefault("beam", _get_load_options(hub)["beam"])
    return method(hub, sentences, *args, **kwargs)


def _check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _OPTIONS and name not in _CALL_PARAMETERS:
            remedy = "".join(f"use {match}, or " for match in get_close_matches(name, _OPTIONS, n=1))
            raise InputError(f"{name} is not a decoding option: {remedy}remove it")
        if value and name in _COMMAND_ONLY_OPTIONS:
            raise InputError(f"{name} {_COMMAND_ONLY_OPTIONS[name]}")


def _prepare_model_copies(hub: GeneratorHubInterface, options: dict[str, Any]) -> torch.nn.ModuleList:
    cfg, models = copy.deepcopy(hub.cfg), copy.deepcopy(hub.models)
    with open_dict(cfg.generation):
        cfg.generation.update({name: options[name] for name in _MODEL_OPTIONS if name in options})
    for model in models:
        for module in model.modules():
            if hasattr(module, "apply_during_inference"):
                module.apply_during_inference = False
        model._is_generation_fast = False
        vars(model).pop("train", None)  # fairseq's replacement, which is bound to the original model
        model.prepare_for_inference_(cfg)
    return models


def _load_language_model(hub: GeneratorHubInterface, path: str) -> torch.nn.Module:
    cache = vars(hub).setdefault("divgen_language_models", {})
    if path not in cache:
        (cache[path],), _ = checkpoint_utils.load_model_ensemble([str(path)], {"data": hub.task.cfg.data})
    return cache[path].to(hub.device)


def _generate_with_options(
    generate: Any, hub: GeneratorHubInterface, tokenized_sentences: Any, *args: Any, **kwargs: Any
) -> Any:
    if torch.is_tensor(tokenized_sentences) and tokenized_sentences.dim() == 1:
        # fairseq's recursion drops the parameters after `verbose`.
        return _generate_with_options(generate, hub, tokenized_sentences[None], *args, **kwargs)[0]
    load_options = _get_load_options(hub)
    options = {**load_options, **dict(zip(("beam", *_CALL_PARAMETERS), args, strict=False)), **kwargs}
    if kwargs.get("score_reference"):  # `score` runs no search, so the default rules do not apply
        for name in OPTION_NAMES - kwargs.keys() - {"compute_dtype"}:
            options.pop(name, None)
    if type(hub.task) in STOCK_TASKS.values() or isinstance(hub.task, DecodingTask):
        _check_options(options)

    hub_copy = copy.copy(hub)
    hub_copy.task = configure_task(hub.task, _get_task_options(options))
    if any((options.get(name) or None) != (load_options.get(name) or None) for name in _MODEL_OPTIONS):
        hub_copy._modules = {**hub._modules, "models": _prepare_model_copies(hub, options)}
    if options.get("print_alignment") is True:
        options["print_alignment"] = "hard"
    if options.get("lm_path"):
        fusion_kwargs = {
            "lm_model": _load_language_model(hub, options.pop("lm_path")),
            "lm_weight": options.get("lm_weight", hub.cfg.generation.lm_weight),
        }
        hub_copy.task = copy.copy(hub_copy.task)
        hub_copy.task.build_generator = partial(
            hub_copy.task.build_generator, extra_gen_cls_kwargs=fusion_kwargs
        )
    if isinstance(hub.task, DecodingTask):  # its config has the other options
        options = {name: value for name, value in options.items() if name not in TASK_OPTIONS}
    results = generate(hub_copy, tokenized_sentences, **options)
    return [hypotheses[: options.get("nbest")] for hypotheses in results]


def install_patches() -> None:
    wrap_attribute(checkpoint_utils, "load_model_ensemble_and_task", _load_with_options)
    wrap_attribute(GeneratorHubInterface, "__init__", _initialize_with_options)
    wrap_attribute(S2THubInterface, "__init__", _initialize_speech_interface)
    wrap_attribute(GeneratorHubInterface, "generate", _generate_with_options)
    for method_name in ("translate", "sample"):
        wrap_attribute(GeneratorHubInterface, method_name, _call_with_loaded_beam)
