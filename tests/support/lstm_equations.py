"""Reference implementations of the LSTM dialogue models, for one unpadded example and one token at a time."""

import torch
import torch.nn.functional as F


def _get_weight_and_bias(state_dict, name):
    return state_dict[f"{name}.weight"], state_dict.get(f"{name}.bias")


def _apply_layer_norm(state_dict, name, x):
    return F.layer_norm(x, x.shape[-1:], *_get_weight_and_bias(state_dict, name))


def _get_lstm_parameters(state_dict, prefix):
    layer_names = sorted({key.rpartition(".")[0] for key in state_dict if key.startswith(prefix)})
    parameter_names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    return [[state_dict[f"{layer}.{name}_l0"] for name in parameter_names] for layer in layer_names]


def _run_lstm(parameters, inputs, cell=None):
    weight_ih, weight_hh, *biases = parameters
    cell = torch.zeros(weight_hh.size(1)) if cell is None else cell
    outputs = [cell.tanh()]
    for x in inputs:
        i, f, g, o = (weight_ih @ x + weight_hh @ outputs[-1] + sum(biases)).chunk(4)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        outputs.append(o.sigmoid() * cell.tanh())
    return torch.stack(outputs[1:])


def _run_memory_network(state_dict, turns, query, hop_count):
    """Return `query` after attending to `turns`, which are ordered from oldest to most recent."""
    embedding_weight = state_dict["encoder.embed_tokens.weight"]
    temporal_embeddings = state_dict["encoder.memory.ages"]
    hidden_size, memory_slots = embedding_weight.size(1), [temporal_embeddings[-1]]
    k = torch.arange(1, hidden_size + 1) / hidden_size
    for age, turn in enumerate(turns[::-1][: len(temporal_embeddings) - 1], 1):
        length = len(turn)
        turn_embedding = sum(
            (1 - j / length - k * (1 - 2 * j / length)) * embedding_weight[token_id]
            for j, token_id in enumerate(turn, 1)
        )
        key_and_value = state_dict["encoder.memory.keys_values.weight"] @ turn_embedding
        memory_slots.append(key_and_value * (hidden_size / length) ** 0.5 + temporal_embeddings[-1 - age])
    keys, values = torch.stack(memory_slots).chunk(2, 1)
    for _ in range(hop_count):
        attention_output = (keys @ query / hidden_size**0.5).softmax(0) @ values
        query = state_dict["encoder.memory.between_hops.weight"] @ query + attention_output
    return query


def compute_response_logits(state_dict, source, prev_output_tokens, turns=(), hop_count=0):
    """Return the logits [target_length, vocab_size]. A `hop_count` of 0 skips the memory network."""
    embedding_weight = state_dict["decoder.embed_tokens.weight"]
    hidden_size = embedding_weight.size(1)
    x = state_dict["encoder.embed_tokens.weight"][source] * hidden_size**0.5
    directions = (
        _get_lstm_parameters(state_dict, f"encoder.lstm.{name}") for name in ("forwards", "backwards")
    )
    for forward, backward in zip(*directions, strict=True):
        x = x + torch.cat([_run_lstm(forward, x), _run_lstm(backward, x.flip(0)).flip(0)], 1)
    x = _apply_layer_norm(state_dict, "encoder.lstm.norm", x)
    summary = torch.cat([x[-1, : hidden_size // 2], x[0, hidden_size // 2 :]])
    if hop_count:
        summary = _run_memory_network(state_dict, turns, summary, hop_count)

    bridge_output = F.linear(summary, *_get_weight_and_bias(state_dict, "decoder.lstm.bridge"))
    input_offset, *cells = bridge_output.view(-1, hidden_size)
    y = embedding_weight[prev_output_tokens] * hidden_size**0.5 + input_offset
    for parameters, cell in zip(_get_lstm_parameters(state_dict, "decoder.lstm.layers"), cells, strict=True):
        y = y + _run_lstm(parameters, y, cell)
    if "decoder.lstm.query.weight" in state_dict:
        scores = y @ state_dict["decoder.lstm.query.weight"].T @ x.T / hidden_size**0.5
        y = torch.cat([y, scores.softmax(1) @ x], 1)
    y = F.linear(y, *_get_weight_and_bias(state_dict, "decoder.lstm.combine"))
    y = _apply_layer_norm(state_dict, "decoder.lstm.norm", y)
    return y @ embedding_weight.T + state_dict["decoder.output_projection.bias"]
