"""Selection of the sacrebleu tokenizer for a text, so that punctuation and unspaced scripts are split."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from divgen_fairseq.metrics.errors import OptionError

_KANA_RANGES = "\u3041-\u30ff\uff66-\uff9f"
_KANA = re.compile(f"[{_KANA_RANGES}]")
_KANA_OR_HAN = re.compile(f"[{_KANA_RANGES}\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
# Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Buginese, Balinese, Yi and Javanese.
_OTHER_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u1950-\u1aaf\u1b00-\u1b7f\ua000-\ua4cf\ua980-\ua9ff\uaa60-\uaadf]"
)
# Segmented words average fewer code points than this, and unsegmented phrases many more.
_MIN_PHRASE_LENGTHS = {_KANA_OR_HAN: 3, _OTHER_UNSPACED: 8}
# The sentence punctuation of Armenian, Arabic, Indic and Ethiopic scripts, which 13a does not split.
_NON_ASCII_PUNCTUATION = "\u0589\u060c\u061b\u061f\u06d4\u0964\u0965\u1362\u1363\u1364\u1367"
_ATTACHED_NON_ASCII = re.compile(rf"[{_NON_ASCII_PUNCTUATION}](?<=\S.)")
# Tokenized text keeps the period of an abbreviation, so only a line's last period counts, and not in "u.s.".
# Semicolons do not count, since they end Moses escapes.
_ATTACHED_ASCII = re.compile(
    r"""[,:!?)](?<=[^\s!-@\[-`{-~].)[.!?"')]*(?=\s|$)"""
    r"""|\.(?<=[^\s.].)(?<!\.\w\.)[."')\u201d\u2019]* *$""",
    re.MULTILINE,
)
# Punctuation that is a separate token, and the escapes of the Moses tokenizer.
_DETACHED = re.compile(rf" [.,{_NON_ASCII_PUNCTUATION}](?=\s|$)| &apos;| &quot; ")
_UNKNOWN_WORD = re.compile("(<<unk>>|<unk>)")
# These tokenizers split only at spaces and punctuation.
_SPACE_BASED_TOKENIZERS = ("none", "13a", "intl")
_SAMPLE_LINE_COUNT = 1000
_CACHED_WORD_COUNT = 2**17


class Tokenizer(NamedTuple):
    """A word tokenizer.

    Args:
        signature: Its name in a metric's signature.
        insert_spaces: Inserts spaces at a line's word boundaries. None splits at existing whitespace only.
    """

    signature: str
    insert_spaces: Callable[[str], str] | None


def select_tokenizer(name: str | None, texts: Sequence[Sequence[str]]) -> Tokenizer:
    """Load one tokenizer for all texts.

    Args:
        name: A sacrebleu tokenizer, or None to detect it from `texts`.
        texts: The lines of each file, references first.
    """
    samples = list(map(_sample_lines, texts))
    required_name = next(filter(None, map(_detect_japanese_or_chinese, samples)), None)
    if required_name and name in _SPACE_BASED_TOKENIZERS:
        raise OptionError(
            "tokenize",
            "the text is Japanese or Chinese without spaces, which {flag} {name} cannot split into words. "
            "Use {flag} {required_name} or {flag} char.",
            {"name": name, "required_name": required_name},
        )
    if name or not texts:
        return _load_tokenizer(name or "none")
    # Only the first text selects `char`: one system's Thai loops must not split English into letters.
    name = (
        required_name
        or detect_unspaced_tokenizer(texts[0])
        or _detect_punctuation_tokenizer(samples)
        or "none"
    )
    tokenizer = _keep_unknown_words(_load_tokenizer(name), texts)
    unsplit_scripts = {"char": [], "zh": [_OTHER_UNSPACED], "ja-mecab": [_OTHER_UNSPACED]}
    scripts = [
        script
        for script in unsplit_scripts.get(name, _MIN_PHRASE_LENGTHS)
        if any(_is_unsegmented(_select_script_lines(lines, script), script) for lines in texts)
    ]
    return _split_script_characters(tokenizer, scripts) if scripts else tokenizer


def _keep_unknown_words(tokenizer: Tokenizer, texts: Sequence[Sequence[str]]) -> Tokenizer:
    """Make `tokenizer` keep `<unk>` as one word. Its signature changes only if `texts` contain one."""
    if (insert_spaces := tokenizer.insert_spaces) is None:
        return tokenizer

    def tokenize_line(line: str) -> str:
        if "<unk>" not in line:
            return insert_spaces(line)
        parts = _UNKNOWN_WORD.split(line)
        parts[::2] = map(insert_spaces, parts[::2])
        return " ".join(parts)

    has_unknown_words = any("<unk>" in line for lines in texts for line in lines)
    return Tokenizer(tokenizer.signature + ("+unk" if has_unknown_words else ""), tokenize_line)


def _split_script_characters(tokenizer: Tokenizer, scripts: Sequence[re.Pattern[str]]) -> Tokenizer:
    """Make `tokenizer` also treat each character of `scripts` as a word."""
    character = re.compile("|".join(script.pattern for script in scripts))
    insert_spaces = tokenizer.insert_spaces or str
    return Tokenizer(
        f"{tokenizer.signature}+char", lambda line: character.sub(r" \g<0> ", insert_spaces(line))
    )


def detect_unspaced_tokenizer(lines: Sequence[str]) -> str | None:
    """Return the tokenizer that `lines` need if they are in a script without spaces, or else None."""
    sample = _sample_lines(lines)
    if name := _detect_japanese_or_chinese(sample):
        return name
    # Lines in other languages must not hide a majority in one script.
    for script in _MIN_PHRASE_LENGTHS:
        script_lines = _select_script_lines(sample, script)
        if 2 * len(script_lines) >= sum(map(bool, sample)) and _is_unsegmented(script_lines, script):
            return _detect_japanese_or_chinese(script_lines) or "char"
    return None


def _sample_lines(lines: Sequence[str]) -> Sequence[str]:
    return lines[:: (len(lines) - 1) // _SAMPLE_LINE_COUNT + 1 or 1]


def _select_script_lines(lines: Sequence[str], script: re.Pattern[str]) -> list[str]:
    """Return the `lines` that are mostly in `script`."""
    return [line for line in lines if not line.isascii() and 2 * len(script.findall(line)) > len(line)]


def _is_unsegmented(sample: Sequence[str], script: re.Pattern[str]) -> bool:
    text = " ".join(sample)
    character_count = 0 if text.isascii() else len(script.findall(text))
    if not character_count:
        return False
    word_count = len(text.split())
    word_length = character_count / word_count
    return word_length >= _MIN_PHRASE_LENGTHS[script] or (
        word_length >= 2 and word_count <= 1.5 * len(sample)
    )


def _detect_japanese_or_chinese(sample: Sequence[str]) -> str | None:
    # Segmented Japanese and Chinese average under 2 characters per word, and have several words per line.
    if not _is_unsegmented(sample, _KANA_OR_HAN):
        return None
    text = "".join(sample)
    return "ja-mecab" if len(_KANA.findall(text)) > 0.1 * len(_KANA_OR_HAN.findall(text)) else "zh"


def _detect_punctuation_tokenizer(samples: Sequence[Sequence[str]]) -> str | None:
    """Return "13a" or "intl" if punctuation is more often attached to words than detached, or else None."""
    texts = ["\n".join(sample) for sample in samples]
    detached_counts = [len(_DETACHED.findall(text)) for text in texts]
    # A few attached marks, in an output with little other punctuation, do not outweigh tokenized references.
    min_count = max(len(samples[0]) / 20, max(detached_counts) / 5)
    for text, detached_count in zip(texts, detached_counts, strict=True):
        non_ascii_count = len(_ATTACHED_NON_ASCII.findall(text))
        attached_count = len(_ATTACHED_ASCII.findall(text)) + non_ascii_count
        if attached_count > max(detached_count, min_count):
            return "intl" if non_ascii_count > 0.1 * attached_count else "13a"
    return None


def _cache_by_word(tokenize: Callable[[str], str]) -> Callable[[str], str]:
    """No rule of 13a spans a space, so tokenizing each distinct word once gives the same tokens faster."""
    tokenize_word = functools.lru_cache(_CACHED_WORD_COUNT)(tokenize)

    def tokenize_line(line: str) -> str:
        if "\n" in line:
            return tokenize(line)
        return " ".join([word if word.isalnum() else tokenize_word(word) for word in line.split()])

    return tokenize_line


def _load_tokenizer(name: str) -> Tokenizer:
    if name == "none":
        return Tokenizer(name, None)
    from sacrebleu.metrics import BLEU

    if name not in BLEU.TOKENIZERS:
        raise OptionError(
            "tokenize",
            "{flag} must be one of {choices}, not {name!r}.",
            {"choices": ", ".join(BLEU.TOKENIZERS), "name": name},
        )
    try:
        tokenizer = BLEU(tokenize=name).tokenizer
    except (RuntimeError, ImportError) as error:
        package = f"'sacrebleu[{name[:2]}]'" if name.endswith("-mecab") else "sentencepiece"
        raise OptionError(
            "tokenize",
            "the {name} tokenizer is not installed. Run pip install {package}, or use {flag} char.",
            {"name": name, "package": package},
        ) from error
    return Tokenizer(tokenizer.signature(), _cache_by_word(tokenizer) if name == "13a" else tokenizer)
