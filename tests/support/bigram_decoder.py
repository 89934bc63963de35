"""A minimal `IncrementalDecoder` for tests of the search."""


class BigramDecoder:
    """Returns the row of the [vocab, vocab] `logits` that belongs to the last token."""

    def __init__(self, logits):
        self.logits = logits

    def compute_logits(self, tokens):
        return self.logits[tokens[:, :, -1].flatten()]

    def reorder_state(self, reorder):
        pass
