from divgen_fairseq.datasets.dialogue.schema import normalize_text


def test_normalize_text_replaces_lone_surrogate():
    assert normalize_text("e\u0301 \u3000\ud83d\n") == "é \ufffd"
