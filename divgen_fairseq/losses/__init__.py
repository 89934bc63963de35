"""The ITF and RRM losses, which need only torch and never materialize a [token_count, vocab_size] tensor."""

from divgen_fairseq.losses.cross_entropy import CrossEntropy, cross_entropy, itf_weights
from divgen_fairseq.losses.rrm import RRMHead, rrm_term

__all__ = ["CrossEntropy", "RRMHead", "cross_entropy", "itf_weights", "rrm_term"]
