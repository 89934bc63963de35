"""Generates a toy dialogue dataset, and decodes the examples of a prepared dataset to text."""

import random
from types import SimpleNamespace

from divgen_fairseq.adapters.data.dialogue_dataset import DialogueDataset
from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.data.dictionaries import TextDictionary
from divgen_fairseq.datasets.layout import DialogueLayout
from divgen_fairseq.tokenization.dictionary import PAD_ID
from tests.support.divgen import run_divgen, write_lines

ALL_INPUTS = DialogueNeeds(history=99, persona=True, distractors=99)
WORDS = "my pet is cat dog fish bird red blue green tall small we like eat walk swim home town"


def prepare_toy_dialogues(directory):
    """Prepare 160 four-turn dialogues, 24 of them for validation, and return the dataset's path.

    The third turn of each dialogue is one of two questions.
    """
    rng = random.Random(0)

    def sample_dialogue():
        first, second, last = (" ".join(rng.sample(WORDS.split(), rng.randint(2, 4))) for _ in range(3))
        return " __eou__ ".join([first, second, rng.choice(["which pet was it", "why"]), last])

    corpus_path = write_lines(directory / "talk.txt", [sample_dialogue() for _ in range(160)])
    data_directory = directory / "data"
    run_divgen(
        "prepare dialogue", corpus_path, "--keep-leaks --valid-size 24 --test-size 8 --out", data_directory
    )
    return data_directory


def decode_utterances(dictionary, utterances):
    """Return the text of each row of an [utterances, length] tensor that is not all padding."""
    return [dictionary.string(row[row != PAD_ID]) for row in utterances if row[0] != PAD_ID]


def read_examples(data_directory, split, needs=ALL_INPUTS, epoch=None):
    """Collate a split into one batch, and return its examples as text, ordered by id.

    If `epoch` is set, the batch is collated as in that epoch of training.
    """
    layout = DialogueLayout(data_directory)
    dictionary = TextDictionary.from_layout(layout)
    dataset = DialogueDataset(layout, split, needs, training=epoch is not None)
    dataset.set_epoch(epoch or 1)
    batch = dataset.collater(list(range(len(dataset))))
    optional_inputs = batch["net_input"].keys() & {"history", "persona", "distractors"}
    return [
        SimpleNamespace(
            context=decode_utterances(dictionary, batch["net_input"]["src_tokens"][row, None])[0],
            response=decode_utterances(dictionary, batch["target"][row, None])[0],
            **{
                name: decode_utterances(dictionary, batch["net_input"][name][row]) for name in optional_inputs
            },
        )
        for row in batch["id"].argsort()
    ]
