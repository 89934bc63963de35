"""Downloads, cleans and splits IWSLT14 German-English, following the standard preprocessing."""

import gzip
import http.client
import re
import shutil
import tarfile
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from divgen_fairseq.datasets.translation.parallel import Pair, collapse_whitespace
from divgen_fairseq.errors import InputError
from divgen_fairseq.fileio.atomic import report_full_disk
from divgen_fairseq.fileio.text import iter_lines

ARCHIVE_URL = "https://dl.fbaipublicfiles.com/fairseq/data/iwslt14/de-en.tgz"
LANGUAGES = ("de", "en")
BPE_MERGE_COUNT = 31_000
STANDARD_PAIR_COUNTS = {"train": 160_239, "valid": 7_283, "test": 6_750}

_TRAIN_FILE_PATTERN = "train.tags.de-en.{}"
_TEST_FILE_PATTERNS = [
    f"IWSLT14.{name}.de-en.{{}}.xml"
    for name in ("TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012")
]
_MAX_SENTENCE_LENGTH = 175
_MAX_LENGTH_RATIO = 1.5
_VALID_INTERVAL = 23  # Every 23rd training pair goes to the valid split.
_MAX_ARCHIVE_BYTES = 1 << 30  # More than ten times the size of the extracted archive.
_TIMEOUT_SECONDS = 60

_METADATA_TAGS = re.compile("<(url|talkid|keywords)>")
_TEXT_TAGS = re.compile("</?(title|description)>")
_SEGMENT_TAGS = re.compile(r'<seg id="\d*">|</seg>')


def download_archive(url: str, output_path: Path) -> None:
    """Download de-en.tgz.

    Args:
        url: The archive's HTTP or HTTPS URL.
        output_path: The file to write.
    """
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            report_full_disk(output_path),
            output_path.open("wb") as file,
        ):
            while block := response.read(1 << 20):
                if file.write(block) and file.tell() > _MAX_ARCHIVE_BYTES:
                    raise InputError(f"{url} is over {_MAX_ARCHIVE_BYTES >> 30} GiB, so it is not de-en.tgz.")
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise InputError(
            f"cannot download {url} ({error}). Download de-en.tgz manually and pass its path."
        ) from None


def extract_archive(archive_path: Path, output_directory: Path, display_name: str) -> None:
    """Extract the training and test files. Paths inside the archive never determine an output path.

    Args:
        archive_path: The path of de-en.tgz.
        output_directory: An existing directory, which receives the files under their base names.
        display_name: The archive's name in error messages.
    """
    patterns = (_TRAIN_FILE_PATTERN, *_TEST_FILE_PATTERNS)
    missing_names = {pattern.format(language) for pattern in patterns for language in LANGUAGES}
    with archive_path.open("rb") as file:
        if file.peek(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise InputError(
                f"{display_name} is a web page, not the archive. Download de-en.tgz and pass its path."
            )
        try:
            with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if member.offset_data + member.size > _MAX_ARCHIVE_BYTES:
                        raise InputError(
                            f"{display_name} extracts to over {_MAX_ARCHIVE_BYTES >> 30} GiB, so it is not "
                            "de-en.tgz."
                        )
                    name = PurePosixPath(member.name).name
                    if name in missing_names and member.isfile() and (source := archive.extractfile(member)):
                        with report_full_disk(output_directory), (output_directory / name).open("wb") as copy:
                            shutil.copyfileobj(source, copy)
                        missing_names.remove(name)
                stream.read(1 << 24)  # Verifies gzip's checksum, which follows the tar file's final padding.
        except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as error:
            raise InputError(
                f"{display_name} is truncated, corrupt or not a .tgz file ({error}). Download it again."
            ) from None
    if missing_names:
        raise InputError(
            f"{display_name} is missing {min(missing_names)}. Pass the IWSLT14 German-English archive, "
            "de-en.tgz."
        )


def read_splits(directory: Path) -> dict[str, list[Pair]]:
    """Return the tokenized, lowercase (German, English) pairs of train, valid and test.

    Args:
        directory: The output directory of `extract_archive`.
    """
    from divgen_fairseq.tokenization.moses import PatchedMosesTokenizer

    tokenize_german, tokenize_english = map(PatchedMosesTokenizer, LANGUAGES)

    def read_pairs(pattern: str, read_sentences: Callable[[Path], list[str]]) -> Iterator[Pair]:
        sources, targets = (read_sentences(directory / pattern.format(language)) for language in LANGUAGES)
        if len(sources) != len(targets):
            raise InputError(
                f"the archive's {pattern.format('de')} has {len(sources):,} sentences but its "
                f"{pattern.format('en')} has {len(targets):,}. Download the archive again."
            )
        for source, target in zip(sources, targets, strict=True):
            yield (
                collapse_whitespace(tokenize_german(source).lower()),
                collapse_whitespace(tokenize_english(target).lower()),
            )

    splits: dict[str, list[Pair]] = {"train": [], "valid": [], "test": []}
    training_pairs = filter(_has_valid_lengths, read_pairs(_TRAIN_FILE_PATTERN, _read_training_sentences))
    for pair_number, pair in enumerate(training_pairs, 1):
        splits["train" if pair_number % _VALID_INTERVAL else "valid"].append(pair)
    for pattern in _TEST_FILE_PATTERNS:
        splits["test"] += read_pairs(pattern, _read_xml_segments)
    return splits


def _read_training_sentences(path: Path) -> list[str]:
    return [_TEXT_TAGS.sub("", line) for line in iter_lines(path) if not _METADATA_TAGS.search(line)]


def _read_xml_segments(path: Path) -> list[str]:
    # An XML parser would decode entities such as "&amp;", which the standard test set retains.
    return [_SEGMENT_TAGS.sub("", line).replace("’", "'") for line in iter_lines(path) if "<seg id" in line]


def _has_valid_lengths(pair: Pair) -> bool:
    min_length, max_length = sorted(len(sentence.split()) for sentence in pair)
    return min_length >= 1 and max_length <= min(_MAX_SENTENCE_LENGTH, _MAX_LENGTH_RATIO * min_length)
