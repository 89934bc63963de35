import pytest

from divgen_fairseq.adapters.generation.config import parse_validation_options
from divgen_fairseq.errors import InputError


def test_parse_validation_options_reads_supported_keys():
    options = parse_validation_options('{"beam": 5, "max_len_a": 1.2, "max_len_b": 10, "unnormalized": true}')
    assert vars(options) == {"beam": 5, "max_len_a": 1.2, "max_len_b": 10, "unnormalized": True}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"beem": 2}', "beem"),
        ('{"repeat_control": 1}', "--repeat-control"),
        ('{"score_reference": true}', "score_reference"),  # it would score the references as the output
        ('{"beam": "2"}', "an integer"),
        ('{"lenpen": null}', "lenpen"),
        ("[5]", "JSON object"),
    ],
)
def test_parse_validation_options_rejects_unsupported_key_or_type(text, message):
    with pytest.raises(InputError, match=message):
        parse_validation_options(text)
