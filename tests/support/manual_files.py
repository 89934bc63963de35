"""Writes tiny synthetic inputs under the file names that the manual's commands use."""

import gzip
import json
import shutil

from tests.support import pretrained
from tests.support.commands import SCRIPTS, TINY_TRANSFORMER, split_arguments
from tests.support.dialogues import WORDS
from tests.support.divgen import format_log_lines, run_divgen, write_lines
from tests.support.iwslt14 import TEST_SETS, write_archive

TRANSFORMER_SIZES = f"{TINY_TRANSFORMER} --encoder-normalize-before --decoder-normalize-before"
MODEL_FLAGS = f"--arch rrm_transformer {TRANSFORMER_SIZES} --criterion rrm_cross_entropy"
HELD_OUT_SIZE = 12


def _make_sentences(count, start=0):
    """Return distinct sentences, so that none is removed as a leak."""
    words = WORDS.split()
    return [
        " ".join(words[index // len(words) ** position % len(words)] for position in range(4))
        for index in range(start, start + count)
    ]


def _copy_file(directory, source, *destinations):
    for destination in destinations:
        (directory / destination).parent.mkdir(exist_ok=True)
        shutil.copy(directory / source, directory / destination)


def _write_generation_logs(directory, references, names):
    """Write logs that each repeat a word in a different subset of the lines."""
    for period, name in enumerate(names, 2):
        log_lines = []
        for index, reference in enumerate(references):
            hypothesis = f"{reference} {reference.split()[0]}" if index % period else reference
            log_lines += format_log_lines(index, hypothesis, reference)
        write_lines(directory / name, log_lines)


def write_translation_files(commands, directory):
    """Write a parallel corpus, its data directory, checkpoints and system outputs into `directory`."""
    (directory / "corpus").mkdir()
    for split, size in {"train": 40, "valid": HELD_OUT_SIZE, "test": HELD_OUT_SIZE}.items():
        write_lines(directory / f"corpus/{split}.de", [line[::-1] for line in _make_sentences(size)])
        write_lines(directory / f"corpus/{split}.en", _make_sentences(size))
    data = directory / "data-bin"
    run_divgen("prepare parallel", directory / "corpus", "--src de --tgt en --out", data)

    ten_epochs = "--batch-size 40 --max-update 10 --validate-interval 10 --no-last-checkpoints"
    flags = "--cpu --optimizer adam --lr 0.01 --num-workers 0 --save-dir"
    commands.run("train", data, MODEL_FLAGS, ten_epochs, flags, directory / "checkpoints")
    _copy_file(directory, "checkpoints/checkpoint10.pt", "checkpoint_best.pt")
    run_divgen("export", directory / "checkpoint_best.pt", "--out", directory / "stock.pt")
    _copy_file(directory, "stock.pt", "model/checkpoint.pt")
    for name in ("dict.de.txt", "dict.en.txt", "sentencepiece.model"):
        _copy_file(directory, f"data-bin/{name}", f"model/{name}")
    converter_flags = "--model_path stock.pt --data_dir data-bin --output_dir ct2-model"
    commands.launch([split_arguments(SCRIPTS / "ct2-fairseq-converter", converter_flags)], cwd=directory)

    _copy_file(directory, "corpus/test.de", "input.de")
    _copy_file(directory, "corpus/test.en", "reference.en")
    references = _make_sentences(HELD_OUT_SIZE)
    records = [{"predict": line, "label": line} for line in references]
    write_lines(directory / "predictions.jsonl", map(json.dumps, records))
    seed_logs = [f"{system}{seed}.log" for system in ("base", "rrm") for seed in "123"]
    _write_generation_logs(directory, references, ["generate-test.txt", *seed_logs])

    members = {}
    for language in ("de", "en"):
        members[f"train.tags.de-en.{language}"] = "\n".join(_make_sentences(50))
        for name in TEST_SETS:
            members[f"IWSLT14.{name}.de-en.{language}.xml"] = '<seg id="1"> my pet </seg>'
    write_archive(directory / "de-en.tgz", members)
    return directory


def _make_personachat_lines(count, start):
    pairs = zip(_make_sentences(count, start), _make_sentences(count, start + 7), strict=True)
    return [
        line
        for context, response in pairs
        for line in ("1 your persona: we swim", f"2 {context}\t{response}")
    ]


def _make_twitter_archive(dialogues):
    conversations = []
    for turns in dialogues:
        messages = [
            {"messageCreate": {"senderId": f"{index % 2}", "text": text, "createdAt": f"{index}"}}
            for index, text in enumerate(turns)
        ]
        conversations.append({"dmConversation": {"messages": messages}})
    return f"window.YTD.direct_messages.part0 = {json.dumps(conversations)}"


def write_dialogue_files(commands, directory):
    """Write dialogue corpora, a data directory, checkpoints and a pretrained model into `directory`."""
    dialogues = [_make_sentences(3, 3 * index) for index in range(240)]
    write_lines(directory / "chats.jsonl", map(json.dumps, dialogues))
    write_lines(directory / "contexts.txt", _make_sentences(100))
    write_lines(directory / "responses.txt", _make_sentences(100, 200))
    (directory / "en.txt.gz").write_bytes(gzip.compress("\n".join(_make_sentences(480)).encode()))
    write_lines(directory / "direct-messages.js", [_make_twitter_archive(dialogues)])
    write_lines(directory / "train.txt", _make_personachat_lines(24, 0))
    write_lines(directory / "valid.txt", _make_personachat_lines(48, 100))
    # transformers prefers a local directory to a hub id of the same name.
    pretrained.write_model(directory / "distilbert/distilgpt2", "gpt2")
    pretrained.write_model(directory / "openai-community/openai-gpt", "openai-gpt")

    data = directory / "data-bin"
    run_divgen("prepare dialogue", directory / "chats.jsonl", "--out", data)
    commands.train(data, directory, "--task divgen_dialogue", MODEL_FLAGS)
    run_divgen("export", directory / "checkpoint_best.pt", "--out", directory / "stock.pt")
    return directory
