"""The decoding flags, and the validation of these and of fairseq's search options."""

import json
import math
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum
from omegaconf import OmegaConf
from omegaconf.errors import ValidationError

from divgen_fairseq.adapters.options import PrecisionConfig, check_compute_dtype, check_number, format_flag
from divgen_fairseq.decoding.processors.base import Option, OptionValues
from divgen_fairseq.decoding.processors.dialogue_penalty import DialoguePenaltyConfig
from divgen_fairseq.decoding.processors.registry import list_available_classes, list_processor_classes
from divgen_fairseq.errors import InputError

# The options that fairseq's search does not implement.
PLUGIN_SEARCH_OPTIONS = ("lenpen_offset", "beam_sample_topk", "rrm_search_topk")
_PROCESSOR_OPTIONS = {option.name: option for cls in list_processor_classes() for option in cls.options}


def _list_options(*, dialogue_only: bool) -> list[Option]:
    classes = [cls for cls in list_processor_classes() if cls.dialogue_only == dialogue_only]
    return [option for cls in classes for option in cls.options]


def _make_config_class(name: str, base: type, options: list[Option]) -> Any:
    """Create the dataclass `name`, which extends `base` with a fairseq config field for each of `options`."""
    config_fields = []
    for option in options:
        field_type: Any = float if option.default is None else type(option.default)
        if option.choices:
            field_type = ChoiceEnum(option.choices)
        if option.default is None:
            field_type = Optional[field_type]
        config_fields.append(
            (option.name, field_type, field(default=option.default, metadata={"help": option.help}))
        )
    return make_dataclass(name, config_fields, bases=(base,), module=__name__)


@dataclass
class SearchOptionsConfig(PrecisionConfig):
    """The decoding flags that belong to no logits processor."""

    rrm_rescore: float = field(
        default=0.0,
        metadata={
            "help": "rank finished hypotheses by log-probability minus this times RRM's 1 - cos; 0 is off"
        },
    )
    lenpen_offset: float = field(
        default=0.0,
        metadata={"help": "divide a score by ((this + length) / (this + 1)) ** lenpen; the RRM paper uses 5"},
    )
    beam_sample_topk: int = field(
        default=0,
        metadata={
            "help": "in beam search, sample --beam candidates for each hypothesis from this many most "
            "probable tokens, as the RRM paper's text describes with 20; 0 is off"
        },
    )
    rrm_search_topk: int = field(
        default=0,
        metadata={
            "help": "the deterministic beam search of the RRM authors' dialogue code: --temperature and a "
            "filter to this many tokens apply to the first hypothesis only, and the search stops when that "
            "one ends; they use 20, and 0 is off"
        },
    )


DecodingConfig: Any = _make_config_class(
    "DecodingConfig", SearchOptionsConfig, _list_options(dialogue_only=False)
)
# A response is not a translation of its context, so the source does not predict its word counts.
DialogueDecodingConfig: Any = _make_config_class(
    "DialogueDecodingConfig",
    DecodingConfig,
    [
        *_list_options(dialogue_only=True),
        replace(_PROCESSOR_OPTIONS["repeat_expectation"], default="frequency"),
    ],
)
OPTION_NAMES = frozenset(field.name for field in fields(DecodingConfig)) - {"_name"}
DIALOGUE_OPTION_NAMES = frozenset(option.name for option in _list_options(dialogue_only=True))


def select_options(args: Any, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those `names` that the namespace or config `args` has."""
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def update_decoding_config(cfg: Any, values: Mapping[str, Any]) -> None:
    """Set `values` in `cfg`, which has the fields of `DecodingConfig`, or raise `InputError`."""
    for name, value in values.items():
        try:
            setattr(cfg, name, value)
        except ValidationError as error:
            raise InputError(f"{name}={value!r} is invalid: {str(error).splitlines()[0]}") from None
    validate_decoding_config(cfg)


def build_decoding_config(values: Mapping[str, Any]) -> Any:
    """Return a `DecodingConfig` with `values` in place of its defaults, or raise `InputError`."""
    cfg = OmegaConf.structured(DecodingConfig)
    update_decoding_config(cfg, values)
    return cfg


def get_option_values(cfg: Any) -> OptionValues:
    """Return the processors' options in the task config `cfg`, with enum members converted to strings."""
    values = select_options(cfg, _PROCESSOR_OPTIONS)
    return {
        name: str(value) if _PROCESSOR_OPTIONS[name].choices and value is not None else value
        for name, value in values.items()
    }


def list_enabled_rules(cfg: Any) -> list[str]:
    """Return the names of the fields that turn on a processor or rescoring in the task config `cfg`."""
    names = [
        name for name, value in get_option_values(cfg).items() if value and _PROCESSOR_OPTIONS[name].enables
    ]
    return [*names, "rrm_rescore"] if cfg.rrm_rescore else names


def needs_earlier_responses(cfg: Any) -> bool:
    """Return whether decoding under the dialogue task's `cfg` depends on the model's earlier responses."""
    return DialoguePenaltyConfig.from_options(get_option_values(cfg)).needs_earlier_responses


def _validate_option(option: Option, value: Any) -> None:
    flag = format_flag(option.name)
    if value is None and option.default is None:
        return
    if option.choices:
        if value not in option.choices:
            raise InputError(f"{flag} must be one of {', '.join(option.choices)}, but is {value}")
    elif not isinstance(option.default, str):
        check_number(flag, value, at_least=option.at_least, below=option.below)


def validate_decoding_config(cfg: Any) -> None:
    """Raise `InputError` if a field of `DecodingConfig` or `DialogueDecodingConfig` is invalid in `cfg`."""
    check_compute_dtype(cfg.compute_dtype)
    values = get_option_values(cfg)
    for name, value in values.items():
        _validate_option(_PROCESSOR_OPTIONS[name], value)
    check_number("--rrm-rescore", cfg.rrm_rescore, below=1000)
    for name in PLUGIN_SEARCH_OPTIONS:
        check_number(format_flag(name), getattr(cfg, name))
    if cfg.rrm_search_topk and cfg.beam_sample_topk:
        raise InputError(
            f"--rrm-search-topk={cfg.rrm_search_topk} and --beam-sample-topk={cfg.beam_sample_topk} select "
            "different searches. Remove one of the two flags."
        )
    for processor_class in list_available_classes(values):
        processor_class.validate_options(values)


def validate_search_options(args: Any) -> None:
    """Reject the search options in `args` that fairseq would ignore, or fail on during the search."""
    beam_size, group_count = getattr(args, "beam", 5), getattr(args, "diverse_beam_groups", -1)
    check_number("--beam", beam_size, at_least=1)
    check_number("--lenpen", getattr(args, "lenpen", 1), at_least=-100, below=100)  # or its power overflows
    unk_penalty = getattr(args, "unkpen", 0)
    if not unk_penalty > -math.inf:  # +inf is valid: it bans the unknown word
        raise InputError(f"--unkpen must be a number, but is {unk_penalty}")
    if group_count > 0 and beam_size % group_count:
        raise InputError(f"--diverse-beam-groups ({group_count}) must divide --beam ({beam_size})")
    for name in ("print_step", "retain_iter_history"):
        if getattr(args, name, False):
            raise InputError(
                f"{format_flag(name)} requires iterative refinement, which this task does not run. "
                "Remove the flag."
            )


# The options that `FairseqTask.build_generator` reads, except those that have no meaning in validation.
_VALIDATION_OPTION_TYPES = {
    **dict.fromkeys(("beam", "min_len", "no_repeat_ngram_size", "sampling_topk", "diverse_beam_groups"), int),
    **dict.fromkeys(("max_len_a", "max_len_b", "lenpen", "unkpen", "temperature", "sampling_topp"), float),
    **dict.fromkeys(("diverse_beam_strength", "diversity_rate"), float),
    **dict.fromkeys(("unnormalized", "sampling", "match_source_len"), bool),
}
# For each option type: the types of the JSON values that it accepts, and their description.
_JSON_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
    bool: ((bool, int), "true or false"),
}


def parse_validation_options(text: str | None) -> Namespace:
    """Parse `text`, the JSON value of `--eval-bleu-args`, into search options.

    Raises:
        InputError: It is not a JSON object, or has an unsupported key or a value of the wrong type.
    """
    try:
        options = Namespace(**json.loads(text or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError(
            f'--eval-bleu-args must be a JSON object such as {{"beam": 5}}, but is {text}'
        ) from error
    for name, value in vars(options).items():
        if name in DecodingConfig.__dataclass_fields__:
            raise InputError(
                f"--eval-bleu-args does not accept {name}. Pass {format_flag(name)} as a separate flag."
            )
        if name not in _VALIDATION_OPTION_TYPES:
            raise InputError(
                f"--eval-bleu-args does not accept {name}. Use {', '.join(_VALIDATION_OPTION_TYPES)}."
            )
        json_types, description = _JSON_TYPES[_VALIDATION_OPTION_TYPES[name]]
        if type(value) not in json_types:
            raise InputError(f"--eval-bleu-args: {name} must be {description}, but is {json.dumps(value)}")
    return options
