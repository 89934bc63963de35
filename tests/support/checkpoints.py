"""Reading, modifying and comparing the checkpoints that commands write."""

import torch

from divgen_fairseq.adapters.checkpoints.io import load_checkpoint


def load_last_checkpoint(save_dir):
    return load_checkpoint(save_dir / "checkpoint_last.pt")


def save_modified_checkpoint(checkpoint, destination, modify):
    """Save `checkpoint` as `destination` after `modify(state)` has changed it in place."""
    state = load_checkpoint(checkpoint)
    modify(state)
    destination.parent.mkdir(exist_ok=True)
    torch.save(state, destination)
    return destination


def assert_same_weights(first_dir, second_dir, tolerance=0.0, ignored_keys=()):
    """Compare the last checkpoints of two directories, except the uninitialized `_float_tensor` buffers."""
    first, second = (
        {
            name: weight
            for name, weight in load_last_checkpoint(save_dir)["model"].items()
            if not name.endswith("_float_tensor") and name not in ignored_keys
        }
        for save_dir in (first_dir, second_dir)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def count_embedding_storages(checkpoint):
    """Return the number of copies of a Transformer's three embedding matrices."""
    names = ("encoder.embed_tokens", "decoder.embed_tokens", "decoder.output_projection")
    return len({checkpoint["model"][f"{name}.weight"].untyped_storage().data_ptr() for name in names})
