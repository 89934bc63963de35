import pytest

from tests.support.models import ITF, JOINT, LSTM, RRM, RRM_TRANSFORMER, TRANSFORMER


@pytest.mark.parametrize(
    ("flags", "expected_texts"),
    [
        (f"{TRANSFORMER} {ITF} --itf-lambda -0.4", ["--itf-lambda", "-0.4"]),
        (f"{TRANSFORMER} {ITF} --label-smoothing 1.5", ["--label-smoothing", "1.5"]),
        (f"{TRANSFORMER} {ITF} --ignore-prefix-size -1", ["--ignore-prefix-size", "-1"]),
        (f"{RRM_TRANSFORMER} {RRM} --quant-noise-scalar 0.1", ["--quant-noise-scalar"]),
        (f"{RRM_TRANSFORMER} {RRM} --rrm-alpha nan", ["--rrm-alpha", "nan"]),
        (f"{RRM_TRANSFORMER} {RRM} --rrm-alpha inf", ["--rrm-alpha", "inf"]),
        (f"{RRM_TRANSFORMER} {RRM} --rrm-distance manhattan", ["--rrm-distance", "manhattan"]),
        (f"{RRM_TRANSFORMER} --compute-dtype fp8", ["--compute-dtype", "fp8"]),
        (f"{RRM_TRANSFORMER} --share-all-embeddings", ["--share-all-embeddings", "--joined-dictionary"]),
        (f"{TRANSFORMER} {RRM}", ["--arch rrm_transformer"]),
        (f"{LSTM} {RRM}", ["--arch"]),
        (JOINT, ["--arch", "--joined-dictionary"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_train_names_invalid_flag_before_first_update(
    commands, separate_data, tmp_path, flags, expected_texts
):
    result = commands.train(separate_data, tmp_path, flags, check=False)
    result.assert_fails_with(*expected_texts)
    assert not result.get_records("train_inner")
    assert not list(tmp_path.iterdir())
