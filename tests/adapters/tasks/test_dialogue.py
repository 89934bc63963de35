import pickle
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from fairseq.data import LanguagePairDataset

from divgen_fairseq.adapters.criterions.token_counts import count_split_tokens
from divgen_fairseq.adapters.data.dialogue_dataset import DialogueDataset
from divgen_fairseq.adapters.data.dialogue_needs import DialogueNeeds
from divgen_fairseq.adapters.tasks.chat import ChatSession
from divgen_fairseq.datasets.layout import DialogueLayout
from divgen_fairseq.errors import InputError
from tests.support import models
from tests.support.building import build_training_setup
from tests.support.dialogues import decode_utterances, prepare_toy_dialogues, read_examples

MEMN2N = f"--arch memn2n_lstm {models.TINY_LSTM}"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepare_toy_dialogues(tmp_path_factory.mktemp("dialogues"))


def build_setup(data, *flags):
    setup = build_training_setup(data, "--task divgen_dialogue", *flags)
    setup.model.eval()
    return setup


def decode_responses(setup, rank=0, world_size=1, batch_size=8, **search_options):
    """Return the words of each validation response, by id."""
    task, responses = setup.task, {}
    generator = task.build_generator(
        [setup.model], Namespace(**{"beam": 2, "max_len_b": 5, **search_options})
    )
    batches = task.get_batch_iterator(
        task.dataset("valid"),
        max_sentences=batch_size,
        num_shards=world_size,
        shard_id=rank,
        disable_iterator_cache=True,
    )
    for batch in batches.frozen_batches[rank::world_size]:
        if sample := task.dataset("valid").collater(batch):
            nbest = task.inference_step(generator, [setup.model], sample)
            for sentence_id, hypotheses in zip(sample["id"].tolist(), nbest, strict=True):
                responses[sentence_id] = task.target_dictionary.string(hypotheses[0]["tokens"]).split()
    return responses


def bias_toward_whole_words(setup):
    """Add a large, skewed output bias to single-token words, so that the model repeats a few of them."""
    dictionary = setup.task.target_dictionary
    is_whole_word = torch.tensor([symbol[0] == "▁" and len(symbol) > 2 for symbol in dictionary.symbols])
    with torch.no_grad():
        setup.model.decoder.fc_out.bias.copy_(torch.where(is_whole_word, 20 + is_whole_word.cumsum(0) / 4, 0))
    return setup


def test_dialogue_task_matches_fairseq_batch_without_dialogue_needs(data):
    setup = build_setup(data, models.LSTM)
    dictionary, layout = setup.task.source_dictionary, DialogueLayout(data)
    source, target = (
        [dictionary.encode_line(line, add_if_not_exist=False) for line in path.read_text().splitlines()]
        for path in (layout.get_text_path("valid", "context"), layout.get_text_path("valid", "response"))
    )
    sizes = [list(map(len, side)) for side in (source, target)]
    fairseq_dataset = LanguagePairDataset(
        source, sizes[0], dictionary, target, sizes[1], left_pad_source=False
    )
    expected = fairseq_dataset.collater([fairseq_dataset[index] for index in setup.sample["id"].tolist()])
    torch.testing.assert_close({name: setup.sample[name] for name in expected}, expected)


def test_count_split_tokens_counts_only_responses(data):
    task = build_setup(data, models.LSTM).task
    responses = DialogueLayout(data).get_text_path("train", "response").read_text().splitlines()
    tokens = torch.cat(
        [task.target_dictionary.encode_line(line, add_if_not_exist=False) for line in responses]
    )
    assert count_split_tokens(task, "train").equal(tokens.bincount(minlength=len(task.target_dictionary)))


def test_count_split_tokens_counts_contexts_for_source_side(data):
    task = build_setup(data, models.LSTM).task
    task.load_dataset("train")
    examples = task.dataset("train")
    contexts = examples.collater(list(range(len(examples))))["net_input"]["src_tokens"]
    expected = contexts[contexts != 1].bincount(minlength=len(task.source_dictionary))
    assert count_split_tokens(task, "train", "source").equal(expected)


def test_dialogue_task_right_aligns_latest_history_turns(data):
    first, second, third = read_examples(data, "valid", DialogueNeeds(history=1))[:3]
    assert (first.history, second.history, third.history) == ([], [first.context], [second.context])
    sample = build_setup(data, MEMN2N).sample
    has_turn = (sample["net_input"]["history"][sample["id"].argsort()[:3], :, 0] != 1).tolist()
    assert has_turn == [[False, False], [False, True], [True, True]]


def test_dialogue_task_scores_depend_only_on_context_with_zero_history_turns(data):
    def compute_scores(*flags):
        setup = build_setup(data, MEMN2N, *flags)
        sample = setup.task.dataset("valid").collater(list(range(2, 72, 3)))  # two different contexts
        generator = setup.task.build_generator([setup.model], Namespace(beam=1, max_len_b=2))
        return {round(nbest[0]["score"].item(), 4) for nbest in generator.generate([setup.model], sample)}

    assert len(compute_scores("--history-turns 0")) <= 2 < len(compute_scores())


def test_dialogue_task_scores_first_turn_equally_with_zero_history_turns(data):
    first_turn_ids = list(range(0, 72, 3))
    without_history, with_history = (
        setup.model(**setup.task.dataset("valid").collater(first_turn_ids)["net_input"])[0]
        for setup in (build_setup(data, MEMN2N, "--history-turns 0"), build_setup(data, MEMN2N))
    )
    assert without_history.equal(with_history)


@pytest.mark.parametrize(
    ("processor_flags", "groups"), [("--mmi-lambda 0.3", -1), ("", 2)], ids=["plugin", "fairseq"]
)
def test_dialogue_task_decodes_ensemble_with_different_needs(data, processor_flags, groups):
    setup = build_setup(data, MEMN2N, processor_flags)
    ensemble = [setup.model, build_setup(data, models.LSTM).model]
    generator = setup.task.build_generator(
        ensemble, Namespace(beam=2, max_len_b=3, diverse_beam_groups=groups)
    )
    assert [len(nbest) for nbest in generator.generate(ensemble, setup.sample)] == [2] * 7


@pytest.mark.parametrize(
    "search_options",
    [{}, {"beam": 1, "sampling": True, "sampling_topk": 3}, {"diverse_beam_groups": 2}],
    ids=["beam", "sampling", "fairseq"],
)
def test_no_repeat_words_bans_within_response_or_dialogue(data, search_options):
    def count_repeats(*flags):
        responses = decode_responses(
            bias_toward_whole_words(build_setup(data, models.LSTM, *flags)), **search_options
        )
        speakers = [
            responses[sentence_id] + responses[sentence_id + 2] for sentence_id in range(0, len(responses), 3)
        ]
        return [
            sum(len(words) - len(set(words)) for words in group) for group in (responses.values(), speakers)
        ]

    response_repeats, dialogue_repeats = count_repeats("--no-repeat-words reply")
    assert response_repeats == 0 < min(dialogue_repeats, count_repeats()[0])
    assert count_repeats("--no-repeat-words dialogue") == [0, 0]


def test_repeat_control_counts_earlier_responses_at_any_batch_size(data):
    without_dialogue_penalty = decode_responses(
        bias_toward_whole_words(build_setup(data, models.LSTM, "--repeat-control 2 --repeat-dialogue 0"))
    )
    setup = bias_toward_whole_words(build_setup(data, models.LSTM, "--repeat-control 2"))
    responses = decode_responses(setup, batch_size=64)
    assert [responses[sentence_id] == without_dialogue_penalty[sentence_id] for sentence_id in range(72)] == [
        True,
        True,
        False,
    ] * 24
    assert (
        decode_responses(setup, 0, 2, batch_size=5) | decode_responses(setup, 1, 2, batch_size=5) == responses
    )


def test_dialogue_dataset_counts_all_input_tokens_with_one_sequence(data):
    dataset = DialogueDataset(
        DialogueLayout(data), "train", DialogueNeeds(history=5, one_sequence=True), True
    )
    dataset = pickle.loads(pickle.dumps(dataset))
    sample = dataset.collater([2])
    inputs = (sample["net_input"]["history"], sample["net_input"]["src_tokens"], sample["target"])
    assert dataset.num_tokens(2) == sum((part != 1).sum() for part in inputs)
    assert list(map(len, dataset.batch_by_size(np.array([2, 5]), max_tokens=3))) == [1, 1]


def test_chat_session_keeps_history_and_persona_per_dialogue(data):
    dictionary = build_setup(data, models.LSTM).task.source_dictionary

    def encode(text):
        return dictionary.encode_line(text, add_if_not_exist=False).tolist()

    chat, model_inputs = ChatSession(DialogueNeeds(history=3, persona=True), [encode("default")]), {}
    for lines in (["a", "b"], ["c", "", "", "Your persona: custom", "d", "e", " ", "__SILENCE__", "f " * 30]):
        chat.read_buffer(lines, encode)
        chat.build_batches(None, 8, max_length=5)
        for batch in chat.next_epoch_itr():
            net_input = chat.add_dialogue_state(batch)["net_input"]
            contexts = decode_utterances(dictionary, net_input["src_tokens"])
            for row, context in enumerate(contexts):
                model_inputs[context[:3]] = [
                    decode_utterances(dictionary, net_input[name][row]) for name in ("persona", "history")
                ]
            chat.add_responses([encode(f"re {context}") for context in contexts])
            assert net_input["src_tokens"].size(1) <= 5
    assert model_inputs == {
        "a": [["default"], []],
        "b": [["default"], ["a", "re a"]],
        "c": [["default"], ["re a", "b", "re b"]],
        "d": [["custom"], []],
        "e": [["custom"], ["d", "re d"]],
        "": [["default"], []],
        "f f": [["default"], ["", "re"]],
    }


@pytest.mark.parametrize(
    ("flags", "expected_flag"),
    [
        ("--history-turns -1", "--history-turns"),
        ("--repeat-dialogue nan", "--repeat-dialogue"),
        ("--persona nurse", "--persona"),
    ],
)
def test_dialogue_task_names_flag_with_invalid_value(data, flags, expected_flag):
    with pytest.raises(InputError, match=expected_flag):
        build_setup(data, models.LSTM, flags)


def test_dialogue_task_rejects_missing_data_and_split(data, tmp_path):
    with pytest.raises(InputError, match="divgen prepare dialogue"):
        build_setup(tmp_path, models.LSTM)
    with pytest.raises(InputError, match="It has: test, train, valid"):
        build_setup(data, models.LSTM).task.load_dataset("dev")


def test_dialogue_penalty_ignores_references_counted_during_decoding(data):
    task = build_setup(data, models.LSTM, "--repeat-dialogue 1").task
    segmenter = task._vocabulary.word_segmenter
    expected = segmenter.compute_unigram_prob("s")
    task.target_dictionary.encode_line("s s s", add_if_not_exist=True)
    assert "s" in segmenter.ids_by_text and segmenter.compute_unigram_prob("s") == expected


def test_dialogue_task_rejects_history_turns_in_training(data):
    with pytest.raises(InputError, match="--history-turns is for decoding"):
        build_setup(data, MEMN2N, "--history-turns 1").task.load_dataset("train")


def test_dialogue_task_accepts_shards_only_with_compatible_dictionary(data, tmp_path):
    extended = shutil.copytree(data, tmp_path / "extended")
    with (extended / "dict.txt").open("a") as file:
        file.write("<mask> 1\n")
    other = Path(__file__).parents[2] / "stored" / "gpt2"
    task = build_setup(Path(f"{extended}:{data}:{other}"), MEMN2N).task
    assert task.target_dictionary.symbols[-1] == "<mask>"
    task.load_dataset("train", epoch=2)
    with pytest.raises(InputError, match="gpt2 has a different dictionary"):
        task.load_dataset("train", epoch=3)


def test_chat_session_keeps_context_beyond_max_tokens():
    chat = ChatSession(DialogueNeeds(), [])
    chat.read_buffer(["4 5 6 7 8 2"], lambda text: list(map(int, text.split())))
    chat.build_batches(3, None, 100)
    (batch,) = chat.next_epoch_itr()
    assert batch["net_input"]["src_tokens"].tolist() == [[4, 5, 6, 7, 8, 2]]
