"""The conversions between lines and the tensors of a text model or of Whisper, for `divgen generate`."""

import inspect
import itertools
import math
import re
import struct
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence

from divgen_fairseq.errors import InputError, format_os_error
from divgen_fairseq.integrations.transformers.batching import EncodedInput, LineDecoder, Output
from divgen_fairseq.integrations.transformers.expectation import infer_expectation
from divgen_fairseq.integrations.transformers.generation import generate

_DEFAULT_MAX_NEW_TOKENS = 512
_POSITIONLESS_MODEL_TYPES = ("bloom", "mamba")  # these mask padding, and need no position_ids
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHISPER_PROMPT_LENGTH = 4  # start, language, task and timestamp mode
_AUDIO_SAMPLES_PER_TOKEN = 1000  # for the limit on a batch's length: 17 windows of 30 seconds


@dataclass(frozen=True)
class LineSettings:
    """The flags of `divgen generate` with these names, and the other `options` of `generate`."""

    prefix: str | None = None
    no_chat_template: bool = False
    source_lang: str | None = None
    target_lang: str | None = None
    max_input_tokens: int | None = None
    max_new_tokens: int | None = None
    repeat_expectation: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


def build_line_decoder(model: Any, processor: Any, settings: LineSettings) -> LineDecoder:
    """Return the decoder for the result of `load_model`, or raise `InputError` if a flag does not apply."""
    decoder_class = SpeechDecoder if model.config.model_type == "whisper" else TextDecoder
    return decoder_class(model, processor, settings)


class TextDecoder:
    """A line is a source for an encoder-decoder model, and a prompt or a chat message for any other."""

    def __init__(self, model: Any, tokenizer: Any, settings: LineSettings) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._is_decoder_only = not model.config.is_encoder_decoder
        self._is_chat = self._is_decoder_only and tokenizer.chat_template and not settings.no_chat_template
        text_config = model.config.get_text_config()
        # A model with relative positions, such as T5, has no limit, but its tokenizer has the trained length.
        self._position_count = getattr(text_config, "max_position_embeddings", None) or math.inf
        default_length = tokenizer.model_max_length if self._position_count == math.inf else math.inf
        self._max_input_length = settings.max_input_tokens or default_length
        self._can_pad = not self._is_decoder_only or _supports_left_padding(model)
        self._line_indices = itertools.count()
        eos = model.generation_config.eos_token_id
        self._eos_ids = [] if eos is None else np.ravel(eos).tolist()
        self._vocab_size = len(model.get_input_embeddings().weight)
        pad_ids = (tokenizer.pad_token_id, *self._eos_ids, 0)
        self._pad = next(index for index in pad_ids if index is not None and index < self._vocab_size)
        self._options = {"num_return_sequences": 1, **settings.options, **self._select_languages()}
        if model.generation_config.pad_token_id is None:
            self._options["pad_token_id"] = self._pad
        if model.generation_config.stop_strings:  # an output that ends at one has padding, but no EOS
            self._eos_ids.append(self._options.get("pad_token_id", model.generation_config.pad_token_id))

    def encode_line(self, line: str) -> EncodedInput:
        text = (self._settings.prefix or "") + line
        if _SURROGATE.search(text):
            raise InputError("the line or --prefix is not valid Unicode. Remove its lone surrogate or byte.")
        if self._is_chat:
            text = self._apply_chat_template(text)
        tokens = self._tokenizer.encode(text, add_special_tokens=not self._is_chat, truncation=False)
        if not tokens:
            raise InputError("the tokenizer has no token for any of its characters. Remove the line.")
        if max(tokens) >= self._vocab_size:
            symbol = self._tokenizer.convert_ids_to_tokens(max(tokens))
            raise InputError(f"the model has no embedding for the token {symbol}. Use the model's tokenizer.")
        if len(tokens) > (limit := self._position_count - self._is_decoder_only):
            raise InputError(f"has {len(tokens):,} tokens, but the model accepts {limit:,}. Split the line.")
        if len(tokens) > self._max_input_length:
            raise InputError(
                f"has {len(tokens):,} tokens, but the limit is {self._max_input_length:,}. Split the line, "
                "or raise --max-input-tokens."
            )
        # LED's decoder has fewer positions than its encoder.
        position_count = getattr(self._model.config, "max_decoder_position_embeddings", self._position_count)
        free_position_count = position_count - (len(tokens) if self._is_decoder_only else 1)
        max_new_tokens = min(self._settings.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS, free_position_count)
        expectation = self._settings.repeat_expectation or infer_expectation(
            self._model, self._tokenizer, tokens
        )
        batch_key = 0 if self._can_pad else len(tokens)
        if self._model.config.model_type == "rwkv":  # its cached steps mix the rows of a batch
            batch_key = next(self._line_indices)
        return EncodedInput((expectation, max_new_tokens, batch_key), len(tokens), torch.tensor(tokens))

    def decode_batch(self, inputs: list[EncodedInput]) -> list[Output]:
        expectation, max_new_tokens, _ = inputs[0].group
        rows, side = [encoded.data for encoded in inputs], "left" if self._is_decoder_only else "right"
        input_ids = pad_sequence(rows, True, self._pad, side).to(self._model.device)
        attention_mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side).to(self._model.device)
        sequences = generate(
            self._model,
            self._tokenizer,
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=max_new_tokens,
            repeat_expectation=expectation,
            # A prefix that does not end in a space may share a token with the line.
            prefix=self._settings.prefix if (self._settings.prefix or "").endswith(" ") else None,
            return_dict_in_generate=False,
            **self._options,
        )
        start = input_ids.size(1) if self._is_decoder_only else 1
        return [self._decode_tokens(tokens, max_new_tokens) for tokens in sequences[:, start:].tolist()]

    def _apply_chat_template(self, text: str) -> str:
        messages = [{"role": "user", "content": text}]
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(
                f"the chat template failed ({error}). Format each prompt, and pass --no-chat-template."
            ) from error

    def _decode_tokens(self, tokens: list[int], max_new_tokens: int) -> Output:
        length = next((index for index, token in enumerate(tokens) if token in self._eos_ids), len(tokens))
        forces_eos = self._model.generation_config.forced_eos_token_id is not None
        text = self._tokenizer.decode(tokens[:length], skip_special_tokens=True)
        return Output(text, length + forces_eos >= max_new_tokens)

    def _select_languages(self) -> dict[str, int]:
        """Set the tokenizer's source language, and return `generate`'s option for the target language."""
        tokenizer, source, target = self._tokenizer, self._settings.source_lang, self._settings.target_lang
        if source is not None:
            self._find_language_id("--source-lang", source)
            tokenizer.src_lang = source
        if target is None:
            return {}
        # The original mBART starts from the language tag, and its successors generate it.
        name = (
            "decoder_start_token_id"
            if type(tokenizer).__name__ == "MBartTokenizer"
            else "forced_bos_token_id"
        )
        return {name: self._find_language_id("--target-lang", target)}

    def _find_language_id(self, flag: str, language: str) -> int:
        if not hasattr(self._tokenizer, "src_lang"):
            raise InputError(f"{flag} does not apply: the model has no language tags. Use --prefix instead.")
        added_ids = self._tokenizer.get_added_vocab()
        language_ids = getattr(self._tokenizer, "lang_code_to_id", None) or added_ids
        if language not in language_ids:
            examples = ", ".join([code for code in language_ids if code[0].isalpha()][:3])
            raise InputError(
                f"{flag} {language} is not a language of the model. Pass a code such as {examples}."
            )
        return language_ids[language]


def _supports_left_padding(model: Any) -> bool:
    """Return whether a decoder-only model's output is independent of the padding before its prompt."""
    if model.generation_config.min_length:  # it counts the padding
        return False
    has_position_ids = "position_ids" in inspect.signature(model.forward).parameters
    return has_position_ids or model.config.model_type in _POSITIONLESS_MODEL_TYPES


class SpeechDecoder:
    """A line is the path of a WAV file of any duration, which Whisper transcribes."""

    def __init__(self, model: Any, processor: Any, settings: LineSettings) -> None:
        self._model, self._processor = model, processor
        for name in ("prefix", "target_lang", "max_input_tokens"):
            if getattr(settings, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} does not apply to Whisper. Remove it.")
        limit = model.config.max_target_positions - _WHISPER_PROMPT_LENGTH
        self._max_new_tokens = min(settings.max_new_tokens or limit, limit)
        self._options = {**settings.options, "repeat_expectation": settings.repeat_expectation}
        if self._options.pop("do_sample", False):  # Whisper samples whenever it has a temperature
            self._options.setdefault("temperature", 1.0)
        if settings.source_lang is not None:
            if f"<|{settings.source_lang}|>" not in getattr(model.generation_config, "lang_to_id", ()):
                raise InputError(
                    f"--source-lang {settings.source_lang} is not a language of the model. Pass a code such "
                    "as de, or omit it for an English-only model."
                )
            self._options["language"] = settings.source_lang

    def encode_line(self, line: str) -> EncodedInput:
        extractor = self._processor.feature_extractor
        path = line.strip()
        sample_count = len(read_audio(path, extractor.sampling_rate))
        # Only the path is kept, since a buffer of recordings may not fit in memory.
        is_long = sample_count > extractor.n_samples
        return EncodedInput((is_long,), sample_count // _AUDIO_SAMPLES_PER_TOKEN + 1, path)

    def decode_batch(self, inputs: list[EncodedInput]) -> list[Output]:
        (is_long,), extractor = inputs[0].group, self._processor.feature_extractor
        features = extractor(
            [read_audio(encoded.data, extractor.sampling_rate) for encoded in inputs],
            sampling_rate=extractor.sampling_rate,
            padding="longest" if is_long else "max_length",
            truncation=False,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        result = generate(
            self._model,
            self._processor,
            **features,
            max_new_tokens=self._max_new_tokens,
            return_timestamps=is_long,
            return_segments=True,
            **self._options,
        )
        texts = self._processor.batch_decode(result["sequences"], skip_special_tokens=True)
        return [
            Output(text, any(self._is_truncated(segment["result"]) for segment in segments))
            for text, segments in zip(texts, result["segments"], strict=True)
        ]

    def _is_truncated(self, window_tokens: torch.Tensor) -> bool:
        return self._model.generation_config.eos_token_id not in window_tokens


def read_audio(path: str, sampling_rate: int) -> np.ndarray:
    """Return the mean of a WAV file's channels, in [-1, 1], at `sampling_rate`.

    Raises:
        InputError: The file is missing, empty, truncated or in another format.
    """
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", wavfile.WavFileWarning)  # unknown metadata chunks
            warnings.filterwarnings("error", "Reached EOF prematurely", wavfile.WavFileWarning)
            file_rate, samples = wavfile.read(path)
    except OSError as error:
        raise InputError(f"{format_os_error(error)} Each line must be the path of a WAV file.") from error
    except wavfile.WavFileWarning as error:
        raise InputError(
            f"{path} is shorter than its header states. Copy it again, or, if it was written to a pipe, "
            "convert it: ffmpeg -i FILE audio.wav"
        ) from error
    except (ValueError, struct.error, UnboundLocalError, ZeroDivisionError) as error:
        raise InputError(f"{path} is not a WAV file. Convert it: ffmpeg -i FILE audio.wav") from error
    if not (samples.size and file_rate):
        raise InputError(f"{path} has no samples, or a sampling rate of 0. Remove the line.")
    audio = samples.reshape(len(samples), -1).mean(1, dtype=np.float32)
    if samples.dtype.kind != "f":
        audio = audio / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return resample_poly(audio, sampling_rate, file_rate)
