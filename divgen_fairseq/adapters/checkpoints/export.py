"""Converts a checkpoint into one that fairseq loads without the plugin."""

from argparse import Namespace
from collections import OrderedDict
from dataclasses import fields
from pathlib import Path
from typing import Any

from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from fairseq.models import ARCH_MODEL_NAME_REGISTRY, MODEL_REGISTRY
from fairseq.tasks.translation import TranslationConfig

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint, save_checkpoint
from divgen_fairseq.adapters.checkpoints.metadata import (
    AVERAGE_KEY,
    FINGERPRINTS_KEY,
    get_stored_fingerprints,
)
from divgen_fairseq.adapters.criterions.base import DivgenCriterion
from divgen_fairseq.adapters.models.base import DivgenModelConfig
from divgen_fairseq.adapters.scorers import ScorerConfig
from divgen_fairseq.adapters.tasks.dialogue import DivgenDialogueConfig
from divgen_fairseq.adapters.tasks.translation import DivgenTranslationConfig
from divgen_fairseq.datasets.layout import DialogueLayout
from divgen_fairseq.errors import InputError

_CROSS_ENTROPY = "label_smoothed_cross_entropy"
# For each fairseq registry, the built-in name that replaces each of the plugin's names.
_FAIRSEQ_NAMES = {
    "task": {"divgen_translation": "translation", "divgen_dialogue": "translation"},
    "optimizer": {"fused_adam": "adam"},
    "scoring": {"repeat": "bleu", "distinct": "bleu", "divgen": "bleu"},
}
# The implicit config of `divgen_dialogue`, as fields of `translation`.
_DIALOGUE_AS_TRANSLATION = {
    "source_lang": DialogueLayout.source,
    "target_lang": DialogueLayout.target,
    "left_pad_source": False,
}


def export_checkpoint(path: Path, output_path: Path) -> None:
    """Write the weights without the RRM head, and the config with only fairseq's names and fields.

    Args:
        path: A checkpoint of `rrm_transformer` or of a model built into fairseq.
        output_path: The file to write.
    """
    checkpoint = load_checkpoint(path)
    if not checkpoint.get("cfg"):
        raise InputError(f"{path} was written by a fairseq older than 0.10.2, so it needs no export.")
    cfg = {name: _convert_namespace_to_dict(section) for name, section in checkpoint["cfg"].items()}
    cfg["model"]["_name"] = cfg["model"]["arch"] = _get_fairseq_architecture(path, cfg["model"])
    if cfg["task"].get("_name") == "divgen_dialogue":
        cfg["task"].update(_DIALOGUE_AS_TRANSLATION)
    names_by_registry = {
        **_FAIRSEQ_NAMES,
        "criterion": dict.fromkeys(_list_plugin_criterions(), _CROSS_ENTROPY),
    }
    for registry, fairseq_names in names_by_registry.items():
        for section, key in ((cfg.get(registry), "_name"), (cfg["model"], registry)):
            if section and section.get(key) in fairseq_names:
                section[key] = fairseq_names[section[key]]
    for name in _list_plugin_fields():
        for section in ("model", *names_by_registry):
            (cfg.get(section) or {}).pop(name, None)
    cfg["common"]["user_dir"] = cfg["model"]["user_dir"] = None
    for name in ("encoder_embed_path", "decoder_embed_path"):  # fairseq would open these files again
        cfg["model"][name] = None
    cfg["model"] = _build_portable_model_config(cfg["model"], cfg["task"])

    update_count = (checkpoint.get("optimizer_history") or [{}])[-1].get("num_updates", 0)
    history = {
        "optimizer_name": "FairseqAdam",
        "lr_scheduler_state": {"best": None},
        "num_updates": update_count,
    }
    exported_checkpoint = {
        "args": None,
        "cfg": cfg,
        "model": {
            name: value for name, value in checkpoint["model"].items() if not name.startswith("rrm_head.")
        },
        "optimizer_history": [{"criterion_name": "LabelSmoothedCrossEntropyCriterion", **history}],
        "extra_state": {FINGERPRINTS_KEY: get_stored_fingerprints(checkpoint)},
    }
    save_checkpoint(exported_checkpoint, output_path)


def is_exported_checkpoint(path: Path) -> bool:
    """Return whether `export_checkpoint` wrote a file.

    Args:
        path: An existing file of any type.
    """
    try:
        checkpoint = load_checkpoint(path)
    except InputError:
        return False
    # Training also stores its iterator in `extra_state`. An average of exports has the state of an export.
    return set(checkpoint.get("extra_state") or ()) == {FINGERPRINTS_KEY} and AVERAGE_KEY not in checkpoint


def _convert_namespace_to_dict(section: Any) -> Any:
    return dict(vars(section)) if isinstance(section, Namespace) else section


def _get_fairseq_architecture(path: Path, model_config: dict[str, Any]) -> str:
    architecture = str(model_config.get("arch") or model_config.get("_name"))
    family = ARCH_MODEL_NAME_REGISTRY.get(architecture, architecture)
    if family == "rrm_transformer":
        return "transformer"  # the checkpoint contains every size, so no named architecture is needed
    if family in MODEL_REGISTRY and MODEL_REGISTRY[family].__module__.startswith("fairseq."):
        return architecture
    reason = (
        "it runs source and target through one stack with no cross-attention, and fairseq has no such model"
        if family == "joint_attention"
        else "fairseq has no such model"
    )
    raise InputError(
        f"{path} cannot be exported: its --arch is {architecture}; {reason}. "
        "Decode it with --user-dir, or train --arch rrm_transformer."
    )


def _list_plugin_criterions() -> list[str]:
    return [name for name, criterion in CRITERION_REGISTRY.items() if issubclass(criterion, DivgenCriterion)]


def _list_plugin_fields() -> set[str]:
    """Return the names of the config fields that the plugin adds to fairseq's."""

    def get_field_names(*configs: Any) -> set[str]:
        return {field.name for config in configs for field in fields(config)}

    fairseq_fields = get_field_names(TranslationConfig, LabelSmoothedCrossEntropyCriterionConfig)
    task_fields = get_field_names(DivgenTranslationConfig, DivgenDialogueConfig)
    criterion_fields = get_field_names(*map(CRITERION_DATACLASS_REGISTRY.get, _list_plugin_criterions()))
    return (
        task_fields | criterion_fields | get_field_names(DivgenModelConfig, ScorerConfig)
    ) - fairseq_fields


def _build_portable_model_config(model_config: dict[str, Any], task_config: dict[str, Any]) -> OrderedDict:
    """Return the model config as items, for fairseq, and with the task's as attributes, for CTranslate2.

    fairseq itself stores an `argparse.Namespace`, which torch does not load without the plugin's allowlist.
    Of the types that torch loads by default, only `OrderedDict` accepts attributes.
    """
    config = OrderedDict(model_config)
    vars(config).update(
        {**model_config, **task_config, "_name": model_config["_name"], "task": task_config["_name"]}
    )
    return config
