import io
import os
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divgen_fairseq_compat.serialization import load_weights_only


def serialize_in_legacy_format(value):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


@given(
    shape=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float16, torch.float32, torch.float64, torch.int64, torch.bool]),
)
def test_load_weights_only_restores_tensors_and_views_from_legacy_format(shape, dtype):
    weight = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
    expected = {"weight": weight, "tied": weight, "view": weight.transpose(0, -1)[1:], "other": torch.ones(3)}
    actual = load_weights_only(io.BytesIO(serialize_in_legacy_format(expected)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual["weight"].data_ptr() == actual["tied"].data_ptr()


def test_load_weights_only_executes_no_code_from_legacy_format(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for data in (serialize_in_legacy_format([DirectoryCreator()]), pickle.dumps(DirectoryCreator(), 2)):
        with pytest.raises(pickle.UnpicklingError, match="mkdir"):
            load_weights_only(io.BytesIO(data))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(("occurrence", "message"), [(0, "larger than the file"), (1, "not resizable")])
def test_load_weights_only_rejects_size_that_exceeds_stored_data(occurrence, message):
    """The element count 77 is pickled twice: as the storage's size, then as the tensor's shape."""
    parts = serialize_in_legacy_format(torch.zeros(77)).split(pickle.BININT1 + bytes([77]))
    sizes = [pickle.BININT1 + bytes([77])] * 2
    sizes[occurrence] = pickle.BININT + (10**6).to_bytes(4, "little")
    with pytest.raises((pickle.UnpicklingError, RuntimeError), match=message):
        load_weights_only(io.BytesIO(parts[0] + sizes[0] + parts[1] + sizes[1] + parts[2]))
