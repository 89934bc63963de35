import pytest

from divgen_fairseq.decoding.processors.base import LogitsProcessor, Option
from divgen_fairseq.decoding.processors.registry import list_processor_classes, register_processor


def test_list_processor_classes_returns_builtin_processors_in_order():
    expected = [
        "RepetitionSuppressor",
        "AntiLanguageModel",
        "NGramBlocking",
        "DialogueRepetitionPenalty",
        "RepeatControl",
    ]
    assert [cls.__name__ for cls in list_processor_classes() if cls.__name__ in expected] == expected


def test_register_processor_rejects_duplicate_option_name():
    class DuplicateProcessor(LogitsProcessor):
        options = (Option("repeat_control", 0.0, "help"),)

    list_processor_classes()
    with pytest.raises(ValueError, match="repeat_control"):
        register_processor(DuplicateProcessor)
