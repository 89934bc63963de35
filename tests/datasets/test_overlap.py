from divgen_fairseq.datasets.overlap import make_comparison_key


def test_make_comparison_key_ignores_case_whitespace_and_punctuation_but_not_emoji():
    assert (
        make_comparison_key("I ’ ll go , OK ?")
        == make_comparison_key("i'll go ＯＫ。")
        != make_comparison_key("i'll go ok 👍")
    )
