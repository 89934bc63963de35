"""A pretrained model's tokenizer as a subword model.

Its tokens are converted to the two schemes that fairseq supports: GPT-2's to sentencepiece's, and OpenAI
GPT's to subword-nmt's. Dictionaries and logits processors then need no special case. A byte that a dictionary
file cannot contain is written as a byte-fallback token, such as "<0x0A>".
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.dictionary import SPECIAL_SYMBOLS, UNK_ID
from divgen_fairseq.tokenization.schemes.byte_level import convert_to_bytes
from divgen_fairseq.tokenization.schemes.sentencepiece import WORD_START_MARKER, SentencePieceScheme
from divgen_fairseq.tokenization.schemes.subword_nmt import CONTINUATION_MARKER, SubwordNmtScheme

TRANSFERTRANSFO_BASE_MODEL = "openai-community/openai-gpt"
SELF_SPEAKER_TOKEN, PARTNER_SPEAKER_TOKEN = "<speaker1>", "<speaker2>"

_UNK_TOKEN = SPECIAL_SYMBOLS[UNK_ID]
_END_OF_WORD_SUFFIX = "</w>"
_UNPRINTABLE = re.compile(f"[^\\S ]|[\x00-\x1f\x7f{WORD_START_MARKER}\udc80-\udcff]")
_ESCAPED_BYTE = re.compile(b"<0x([0-9A-F]{2})>")
_SPLIT_CONTRACTION = re.compile(r"(?<=\w) ' (?=(?:s|m|t|d|re|ve|ll)\b)")


class PretrainedTokenizer:
    """The BPE tokenizer of a GPT-2 or OpenAI GPT model. It implements `subwords.SubwordModel`.

    Args:
        path: A file that `save_tokenizer_json` wrote.
    """

    name = "pretrained"
    file_name = "tokenizer.json"

    def __init__(self, path: Path) -> None:
        with _report_missing_transformers():
            from tokenizers import Tokenizer

        contents = path.read_bytes()
        try:
            self._tokenizer = Tokenizer.from_buffer(contents)
        except ValueError:
            raise InputError(f"{path} is not a tokenizer, or is truncated. Copy it again.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "<|endoftext|>" in the input is ordinary text.
        tokenizer_json = json.loads(contents)
        self._id_to_token = build_id_to_token(tokenizer_json)
        self._is_byte_level = _is_byte_level(tokenizer_json)
        self._scheme = SentencePieceScheme() if self._is_byte_level else SubwordNmtScheme()
        self.post_process = self._scheme.name

    def encode(self, lines: list[str]) -> list[list[str]]:
        # GPT-2 encodes the preceding space in a word's first token, so a line's first word needs one too.
        prefix_space = " " if self._is_byte_level else ""
        texts = [line and prefix_space + line for line in lines]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [
            [self._id_to_token.get(token_id, _UNK_TOKEN) for token_id in encoding.ids]
            for encoding in encodings
        ]

    def decode(self, pieces: list[str]) -> str:
        data = b"".join(map(self._decode_to_bytes, pieces))
        text = " ".join(data.decode(errors="replace").split())
        # OpenAI GPT splits "i'm" into three tokens.
        return text if self._is_byte_level else _SPLIT_CONTRACTION.sub("'", text)

    def list_pieces(self) -> list[str]:
        """Return the whole vocabulary, since the model can generate tokens that the corpus lacks."""
        tokens = (token for token in self._id_to_token.values() if token != _UNK_TOKEN)
        return [*tokens, SELF_SPEAKER_TOKEN, PARTNER_SPEAKER_TOKEN]

    def _decode_to_bytes(self, token: str) -> bytes:
        if token in (SELF_SPEAKER_TOKEN, PARTNER_SPEAKER_TOKEN):
            return b" "
        data = self._scheme.decode_token(token).encode()
        return _ESCAPED_BYTE.sub(lambda match: bytes([int(match[1], 16)]), data)


@contextmanager
def import_transformers(name: str) -> Iterator[Any]:
    """Yield the `transformers` module, and convert any error in the block to a short `InputError`.

    Args:
        name: The value of `--pretrained` that the block loads, for the error message.
    """
    # fairseq installs torchaudio, often a build that is incompatible with the installed torch, and
    # transformers imports it with every model unless it is absent.
    try:
        import torchaudio  # noqa: F401
    except (ImportError, OSError, RuntimeError):
        sys.modules["torchaudio"] = None  # type: ignore[assignment]
    with _report_missing_transformers():
        import transformers
    try:
        yield transformers
    except InputError:
        raise
    except Exception as error:  # The hub, json, safetensors and tokenizers all raise different types.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"cannot open --pretrained {name}: {reason}. Pass a Hugging Face model id, such as "
            "distilbert/distilgpt2, or a directory that save_pretrained wrote."
        ) from error


def load_tokenizer_json(name: str) -> dict[str, Any]:
    """Return the parsed tokenizer.json of a pretrained model.

    Args:
        name: A Hugging Face model id or a local directory.
    """
    with import_transformers(name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer_json = json.loads(tokenizer.backend_tokenizer.to_str())
    model = tokenizer_json["model"]
    if model["type"] != "BPE" or not (
        _is_byte_level(tokenizer_json) or model["end_of_word_suffix"] == _END_OF_WORD_SUFFIX
    ):
        raise InputError(
            f"--pretrained {name} has an unsupported tokenizer. Use a GPT-2 or OpenAI GPT model."
        )
    if not model["merges"]:  # transformers creates an empty tokenizer if the files are missing.
        raise InputError(f"--pretrained {name} contains no tokenizer. Save the model's tokenizer there.")
    return tokenizer_json


def save_tokenizer_json(name: str, path: Path) -> None:
    """Store the tokenizer of a pretrained model, so that later steps need no access to the hub.

    Args:
        name: A Hugging Face model id or a local directory.
        path: The file to write.
    """
    path.write_text(json.dumps(load_tokenizer_json(name), ensure_ascii=False), encoding="utf-8")


def build_id_to_token(tokenizer_json: dict[str, Any]) -> dict[int, str]:
    """Map a pretrained tokenizer's ids to dictionary symbols. Special tokens other than unknown are omitted.

    Args:
        tokenizer_json: The parsed tokenizer.json.
    """
    model = tokenizer_json["model"]
    special_ids = {token["id"] for token in tokenizer_json["added_tokens"]}
    convert_token = _convert_gpt2_token if _is_byte_level(tokenizer_json) else _convert_openai_gpt_token
    id_to_token = {
        token_id: convert_token(token)
        for token, token_id in model["vocab"].items()
        if token_id not in special_ids
    }
    if model.get("unk_token") in model["vocab"]:
        id_to_token[model["vocab"][model["unk_token"]]] = _UNK_TOKEN
    return id_to_token


@contextmanager
def _report_missing_transformers() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            "pretrained models need the transformers package: pip install 'transformers>=5'"
        ) from error


def _is_byte_level(tokenizer_json: dict[str, Any]) -> bool:
    return (tokenizer_json["pre_tokenizer"] or {}).get("type") == "ByteLevel"


def _escape_unprintable(text: str) -> str:
    def format_bytes(match: re.Match[str]) -> str:
        return "".join(f"<0x{byte:02X}>" for byte in match[0].encode(errors="surrogateescape"))

    return _UNPRINTABLE.sub(format_bytes, text)


def _convert_gpt2_token(token: str) -> str:
    text = convert_to_bytes(token).decode(errors="surrogateescape")
    return _escape_unprintable(text).replace(" ", WORD_START_MARKER)


def _convert_openai_gpt_token(token: str) -> str:
    if token.endswith(_END_OF_WORD_SUFFIX):
        return _escape_unprintable(token.removesuffix(_END_OF_WORD_SUFFIX))
    return _escape_unprintable(token + CONTINUATION_MARKER)
