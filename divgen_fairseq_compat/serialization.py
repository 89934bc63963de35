"""Loads a fairseq checkpoint of any torch format without executing its code."""

import os
import pickle
from typing import Any, BinaryIO

import torch
from torch import _weights_only_unpickler

_ZIP_MAGIC = b"PK\x03\x04"
_ELEMENT_COUNT_BYTES = 8


def load_weights_only(file: BinaryIO, map_location: Any = "cpu") -> Any:
    """Load an object as `torch.load(weights_only=True)` does, also from torch's pre-1.6 format.

    Args:
        file: Seekable binary file, positioned at its start.
        map_location: Passed to `torch.load`. A pre-1.6 file always loads on the CPU.

    Raises:
        pickle.UnpicklingError: The file references a type that is not allowed, or is corrupt.
    """
    from divgen_fairseq_compat.safe_types import allow_fairseq_types  # imports fairseq

    allow_fairseq_types()
    is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    file.seek(0)
    return torch.load(file, map_location, weights_only=True) if is_zip else _load_legacy_format(file)


class _LegacyUnpickler(_weights_only_unpickler.Unpickler):
    """torch's restricted unpickler, with storages backed by buffers that are filled afterwards."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, tuple[bytearray, torch.TypedStorage]] = {}
        self._unassigned_bytes = file_size

    def persistent_load(self, storage_id: tuple) -> torch.TypedStorage:
        _, storage_type, key, _, element_count, view_metadata = storage_id
        dtype = storage_type.dtype
        if view_metadata is not None:
            raise pickle.UnpicklingError("storage views, written by torch before 0.4, are not supported")
        if key not in self.storages:
            byte_count = element_count * dtype.itemsize
            if not 0 <= byte_count <= self._unassigned_bytes:
                raise pickle.UnpicklingError(f"storage {key} is larger than the file")
            self._unassigned_bytes -= byte_count
            # Such a storage is not resizable, so a tensor whose shape exceeds it is rejected.
            buffer = bytearray(byte_count)
            data = torch.frombuffer(buffer, dtype=torch.uint8) if buffer else torch.empty(0)
            storage = torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)
            self.storages[key] = buffer, storage
        return self.storages[key][1]


def _load_legacy_format(file: BinaryIO) -> Any:
    """Read five pickles (magic number, version, platform, object, storage keys), then the storages."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if _weights_only_unpickler.load(file) != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("the file was not written by torch.save")
    for _ in ("version", "platform"):
        _weights_only_unpickler.load(file)
    unpickler = _LegacyUnpickler(file, file_size)
    result = unpickler.load()
    keys = _weights_only_unpickler.load(file)
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("the stored tensor data does not match the referenced storages")
    for key in keys:
        buffer, storage = unpickler.storages[key]
        element_count = int.from_bytes(file.read(_ELEMENT_COUNT_BYTES), "little")
        expected_bytes = element_count * storage.dtype.itemsize
        if not expected_bytes == len(buffer) == file.readinto(buffer):  # type: ignore[attr-defined]
            raise pickle.UnpicklingError(f"storage {key} is truncated")
    return result
