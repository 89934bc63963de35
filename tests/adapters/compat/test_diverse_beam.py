import math
from types import SimpleNamespace

import pytest
import torch
from fairseq.search import DiverseBeamSearch

import divgen_fairseq  # noqa: F401

EOS = 2


class FakeDictionary(SimpleNamespace):
    def __len__(self):
        return 7


def parse_hypotheses(result):
    rows = [line.split("\t") for line in result.stdout.splitlines() if line.startswith("H-")]
    return sorted((row[0], row[2]) for row in rows)


def test_step_replaces_ended_hypothesis_within_its_group():
    search = DiverseBeamSearch(FakeDictionary(pad=lambda: 1, unk=lambda: 3, eos=lambda: EOS), 2, 10.0)
    row = torch.tensor([-90.0, -90, -1, -90, -2, -3, -4])
    scores, tokens, parents = search.step(0, row.repeat(1, 4, 1), None)
    # Group 0 ends once and continues with 4 and 5. Group 1 is penalized by 10 for each of those three tokens.
    assert tokens[0, :6].tolist() == [EOS, EOS, 4, 6, 5, 4]
    assert scores[0].tolist() == [-1, -11, -2, -4, -3, -12, -math.inf, -math.inf]
    assert parents[0, :6].tolist() == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("task", ["translation", "divgen_translation"])
def test_generate_lists_same_hypotheses_at_any_batch_size(commands, joined_data, stock_checkpoint, task):
    flags = f"--task {task} --diverse-beam-groups 2 --beam 4 --nbest 4 --batch-size"
    unbatched_result, batched_result = (
        commands.generate(joined_data, stock_checkpoint, flags, size) for size in (1, 8)
    )
    assert len(parse_hypotheses(unbatched_result)) == 13 * 4
    assert parse_hypotheses(batched_result) == parse_hypotheses(unbatched_result)
    lines = batched_result.stdout.splitlines()
    word_counts = [len(line.split("\t")[2].split()) for line in lines if line.startswith("H-")]
    score_counts = [len(line.split("\t")[1].split()) for line in lines if line.startswith("P-")]
    assert score_counts == [count + 1 for count in word_counts]  # one EOS each


def test_generate_rejects_beam_that_groups_do_not_divide(commands, joined_data, stock_checkpoint):
    result = commands.generate(joined_data, stock_checkpoint, "--beam 5 --diverse-beam-groups 2", check=False)
    result.assert_fails_with("--beam 5", "--diverse-beam-groups 2")
