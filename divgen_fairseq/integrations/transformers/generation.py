"""`model.generate` with repeat control."""

from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList

from divgen_fairseq.errors import InputError
from divgen_fairseq.integrations.transformers.logits_processor import RepeatControlLogitsProcessor


def generate(
    model: Any,
    tokenizer: Any,
    inputs: Tensor | None = None,
    *,
    repeat_control: float = 1.0,
    repeat_expectation: str | None = None,
    prefix: str | None = None,
    **kwargs: Any,
) -> Any:
    """Call `model.generate` with repeat control, and return its result.

    Args:
        model: An encoder-decoder, decoder-only or speech model.
        tokenizer: Its tokenizer, or the processor that has one.
        inputs: The token ids or audio features, unless they are passed by keyword.
        repeat_control: The strength. At 0, the call is exactly `model.generate`.
        repeat_expectation: As for `RepeatControlLogitsProcessor`.
        prefix: The task prefix that every source begins with, such as "translate English to German: ".
            See `RepeatControlLogitsProcessor` for the default.
        **kwargs: The arguments of `model.generate`. Repeat control runs after any `logits_processor`,
            and before temperature, top-k and top-p.

    Raises:
        InputError: An argument is invalid, or selects assisted generation.
    """
    if repeat_control != 0:
        for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"):
            if _get_setting(name, model, kwargs) not in (None, False):
                raise InputError(f"repeat control does not support assisted generation. Remove {name}.")
        processor = RepeatControlLogitsProcessor(
            model,
            tokenizer,
            kwargs.get("input_ids") if inputs is None else inputs,
            num_beams=_get_setting("num_beams", model, kwargs) or 1,
            strength=repeat_control,
            repeat_expectation=repeat_expectation,
            prefix=prefix,
            forced_bos_token_id=_get_setting("forced_bos_token_id", model, kwargs),
        )
        kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), processor])
    if _get_setting("stop_strings", model, kwargs) or _get_setting("token_healing", model, kwargs):
        kwargs["tokenizer"] = getattr(tokenizer, "tokenizer", tokenizer)
    return model.generate(**kwargs) if inputs is None else model.generate(inputs, **kwargs)


def _get_setting(name: str, model: Any, kwargs: dict[str, Any]) -> Any:
    """Return the value of the generation setting `name` that `model.generate(**kwargs)` uses, or None."""
    if name in kwargs:
        return kwargs[name]
    value = getattr(kwargs.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value
