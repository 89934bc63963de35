from pathlib import Path

import pytest
import torch
from fairseq.models import BaseFairseqModel

from divgen_fairseq.errors import InputError

LIMITS = {"max_len_a": 0.5, "max_len_b": 1}


def list_tokens(results):
    return [[hypothesis["tokens"].tolist() for hypothesis in hypotheses] for hypotheses in results]


@pytest.mark.parametrize(
    "flags",
    [
        LIMITS,
        {**LIMITS, "repeat_control": 1},
        {**LIMITS, "rrm_search_topk": 5},
        {**LIMITS, "use_plugin": False},
        {**LIMITS, "diversity_rate": 0.7},
        {**LIMITS, "diverse_beam_groups": 3, "repeat_control": 1},
        {**LIMITS, "max_len_b": 3, "print_alignment": "hard"},
        {"match_source_len": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("prefix_size", [0, 2])
def test_generator_matches_batch_size_one_under_length_limit(decoding, flags, prefix_size):
    net_input, prefixes = (
        decoding.sample["net_input"],
        decoding.sample["target"][:, :prefix_size] if prefix_size else None,
    )
    expected = []
    for row, length in enumerate(net_input["src_lengths"]):
        single_input = {
            "src_tokens": net_input["src_tokens"][row, None, -length:],
            "src_lengths": length[None],
        }
        sample, prefix = {"net_input": single_input}, None if prefixes is None else prefixes[row, None]
        expected += decoding.decode("transformer", sample=sample, prefix_tokens=prefix, **flags)
    assert list_tokens(decoding.decode("transformer", prefix_tokens=prefixes, **flags)) == list_tokens(
        expected
    )


@pytest.mark.parametrize("architecture", ["transformer", "lstm"])
def test_alignments_ignore_padding_under_length_limit(decoding, architecture):
    net_input, flags = decoding.sample["net_input"], {**LIMITS, "print_alignment": "hard"}
    prefixes = net_input["src_tokens"][:, :0]  # any prefix makes the search decode subsets of the batch
    length = net_input["src_lengths"][-1]
    single_input = {"src_tokens": net_input["src_tokens"][-1:, -length:], "src_lengths": length[None]}
    expected = decoding.decode(architecture, sample={"net_input": single_input}, **flags)[0][0]["alignment"]
    assert (
        expected
        and decoding.decode(architecture, prefix_tokens=prefixes, **flags)[-1][0]["alignment"] == expected
    )


@pytest.mark.parametrize("use_plugin", [False, True])
def test_sampling_stops_at_each_sentence_limit(decoding, use_plugin):
    torch.manual_seed(0)
    results = decoding.decode(
        "transformer", use_plugin=use_plugin, sampling=True, temperature=50.0, beam=8, **LIMITS
    )
    expected = [length // 2 + 2 for length in decoding.sample["net_input"]["src_lengths"].tolist()]
    assert [max(map(len, hypotheses)) for hypotheses in list_tokens(results)] == expected


@pytest.mark.parametrize("use_plugin", [False, True])
def test_generator_rejects_min_len_above_shortest_limit(decoding, use_plugin):
    with pytest.raises(InputError, match="--min-len is 4"):
        decoding.decode("transformer", use_plugin=use_plugin, min_len=4, **LIMITS)


@pytest.mark.parametrize("task", ["translation", "divgen_translation"])
def test_translate_stops_loop_at_sentence_limit_when_batch_has_longer_source(real_data, task):
    directory = real_data / "model"
    bpe_options = {"bpe": "sentencepiece", "sentencepiece_model": str(directory / "sentencepiece.model")}
    model = BaseFairseqModel.from_pretrained(str(directory), "checkpoint.pt", task=task, **bpe_options)
    lines = (Path(__file__).parents[2] / "fixtures/decoding/batch_dependent.de").read_text().splitlines()
    outputs = model.translate(lines, lenpen=1.7, max_len_a=2, max_len_b=10)
    assert len(outputs[0].split()) == 27
