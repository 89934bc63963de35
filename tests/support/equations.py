"""Direct implementations of the papers' equations: the references for the optimized code."""

import math
from collections import Counter

import torch
import torch.nn.functional as F

PAD = 1


def sample_tokens(lengths, vocab_size, left_pad=False):
    """Return a padded batch [len(lengths), max(lengths)] of random ids from 2 to `vocab_size` - 1."""
    tokens = torch.full((len(lengths), max(*lengths, 1)), PAD)
    for row, length in zip(tokens, lengths, strict=True):
        row[:length] = torch.randint(2, vocab_size, (length,))
    return tokens.flip(1) if left_pad else tokens


def count_file_tokens(path, dictionary):
    """Return the count [vocab_size] of each symbol in a tokenized text file, with one EOS per line."""
    counts = Counter(token for line in path.read_text().splitlines() for token in [*line.split(), "</s>"])
    return torch.tensor([counts[symbol] for symbol in dictionary.symbols])


def compute_token_losses(logits, target, smoothing):
    """Return the label-smoothed cross-entropy and the NLL of each token, with 0 at padding."""
    log_probs = logits.log_softmax(-1)
    vocab_size, token_mask = logits.size(-1), target != PAD
    target_probs = torch.full_like(logits, smoothing / (vocab_size - 1))
    target_probs = target_probs.scatter(-1, target[..., None], 1 - smoothing)
    nll = -log_probs.gather(-1, target[..., None])[..., 0]
    return -(target_probs * log_probs).sum(-1) * token_mask, nll * token_mask


def compute_unlikelihood(logits, target):
    """Return each token's sum of -log(1 - p) over the earlier tokens except its target, with 0 at padding."""
    probs, losses = logits.softmax(-1), torch.zeros_like(logits[..., 0])
    for batch_index, token_ids in enumerate(target.tolist()):
        for position, token_id in enumerate(token_ids):
            candidates = [] if token_id == PAD else list(set(token_ids[:position]) - {token_id, PAD})
            losses[batch_index, position] = -(1 - probs[batch_index, position, candidates]).log().sum()
    return losses


def compute_rrm_term(head_logits, embedding_weight, source, target, distance):
    """Return the RRM distance summed over the batch."""
    total = 0
    for logits, source_row, target_row in zip(head_logits, source, target, strict=True):
        source_ids, probs = source_row[source_row != PAD], logits[target_row != PAD].softmax(-1)
        source_sum, predicted_sum = embedding_weight[source_ids].sum(0), probs.sum(0) @ embedding_weight
        if distance == "cosine":
            total = total + 1 - source_sum @ predicted_sum / (source_sum.norm() * predicted_sum.norm())
        else:
            total = total + (source_sum / len(source_ids) - predicted_sum / len(probs)).norm()
    return total


def compute_joint_attention_logits(state_dict, source, target, head_count, windows):
    """Return the logits of one unpadded sentence pair, processed as one sequence with one attention mask."""
    embedding_weight = state_dict["decoder.embed_tokens.weight"]
    hidden_size, source_length = embedding_weight.size(1), len(source)

    def embed_tokens(tokens, segment):
        frequencies = torch.exp(-math.log(10000) * torch.arange(hidden_size // 2) / (hidden_size // 2 - 1))
        angles = (torch.arange(len(tokens))[:, None] + PAD + 1) * frequencies  # fairseq counts from pad + 1
        embeddings = embedding_weight[tokens] + state_dict["decoder.embed_sides"][segment]
        return math.sqrt(hidden_size) * embeddings + torch.cat([angles.sin(), angles.cos()], 1)

    def can_attend(i, j, window):
        if i < source_length:
            return j < source_length and (window is None or -window / 2 <= j - i < window / 2)
        return j < source_length or (j <= i and (window is None or i - window < j))

    x = torch.cat([embed_tokens(source, 0), embed_tokens(target, 1)])
    for layer_index, window in enumerate(windows):

        def get_parameters(name, prefix=f"decoder.layers.{layer_index}"):
            return state_dict[f"{prefix}.{name}.weight"], state_dict[f"{prefix}.{name}.bias"]

        mask = torch.tensor([[can_attend(i, j, window) for j in range(len(x))] for i in range(len(x))])
        q, k, v = F.linear(x, *get_parameters("in_proj")).view(len(x), 3, head_count, -1).permute(1, 2, 0, 3)
        scores = (q @ k.mT / math.sqrt(hidden_size / head_count)).masked_fill(~mask, -math.inf)
        attention_output = (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)
        x = x + F.linear(attention_output, *get_parameters("out_proj"))
        x = F.layer_norm(x, [hidden_size], *get_parameters("self_attn_layer_norm"))
        x = x + F.linear(F.linear(x, *get_parameters("fc1")).relu(), *get_parameters("fc2"))
        x = F.layer_norm(x, [hidden_size], *get_parameters("final_layer_norm"))
    return x[source_length:] @ embedding_weight.T


def assert_same_gradients(actual, expected, inputs, tolerance=1e-5):
    """Assert that two scalars and their gradients agree within `tolerance` * max(1, largest magnitude)."""
    # The factor checks that a custom backward pass uses its incoming gradient.
    gradients = (torch.autograd.grad(1.7 * loss, inputs, retain_graph=True) for loss in (actual, expected))
    for actual_value, expected_value in [(actual, expected), *zip(*gradients, strict=True)]:
        atol = tolerance * max(1.0, expected_value.abs().max().item())
        torch.testing.assert_close(actual_value.double(), expected_value.double(), rtol=0, atol=atol)
