from divgen_fairseq.datasets.dialogue.schema import Dialogue
from divgen_fairseq.datasets.dialogue.splits import add_distractors


def test_add_distractors_samples_from_other_dialogues_when_one_dominates_split():
    dialogues = [
        Dialogue.from_turns([f"turn {index}" for index in range(2000)]),
        Dialogue.from_turns(list("xyz")),
    ]
    long_dialogue, short_dialogue = add_distractors(dialogues, 3, seed=1)
    assert all(sorted(distractors) == ["y", "z"] for distractors in long_dialogue.distractors)
    assert all(len(set(distractors) - set("xyz")) == 3 for distractors in short_dialogue.distractors)
