"""The references are the forward pass of `transformers` on single sequences, and the papers' equations."""

import json
import logging
import math
from argparse import Namespace
from collections import Counter
from itertools import chain

import pytest
import torch
import torch.nn.functional as F

from divgen_fairseq.errors import InputError
from divgen_fairseq.tokenization.pretrained import build_id_to_token, load_tokenizer_json
from tests.support import pretrained
from tests.support.building import build_training_setup
from tests.support.divgen import run_divgen, run_divgen_json
from tests.support.models import RRM_TRANSFORMER

MODEL = "--task divgen_dialogue --arch transfertransfo --dropout 0 --attention-dropout 0"
BASELINE = "--criterion itf_cross_entropy --itf-lambda 0"
BOS, PAD, EOS = 0, 1, 2


@pytest.fixture(scope="module", params=["gpt2", "openai-gpt"])
def data(request, persona_data):
    return persona_data(request.param)


@pytest.fixture(scope="module")
def gpt2_data(persona_data):
    return persona_data("gpt2")


class ReferenceModel:
    """The pretrained model in `transformers`, with its token embeddings in the dictionary's order."""

    def __init__(self, setup):
        import transformers

        model_name, dictionary = setup.cfg.model.pretrained, setup.task.target_dictionary
        self.model = transformers.AutoModel.from_pretrained(model_name).eval()
        self.self_speaker, self.partner_speaker = map(dictionary.index, ("<speaker1>", "<speaker2>"))
        # Tokens that the pretrained model does not have keep the plugin's embeddings.
        weight = setup.model.source_embedding_weight.detach().clone()
        for token_id, token in build_id_to_token(load_tokenizer_json(model_name)).items():
            weight[dictionary.index(token)] = self.model.get_input_embeddings().weight[token_id].detach()
        self.model.set_input_embeddings(torch.nn.Embedding.from_pretrained(weight, freeze=False))
        self.embedding_weight = self.model.get_input_embeddings().weight

    def build_segments(self, net_input, batch_index):
        """Return persona, history and context, each as a list of turns that start with a special token."""

        def get_utterances(key):
            if key not in net_input:
                return []
            rows = net_input[key][batch_index].view(-1, net_input[key].size(-1)).tolist()
            return [tokens[: tokens.index(EOS)] for tokens in rows if EOS in tokens]

        history = []
        for index_from_end, tokens in enumerate(reversed(get_utterances("history"))):
            history.insert(0, [self.partner_speaker if index_from_end % 2 else self.self_speaker, *tokens])
        persona = [BOS, *chain(*get_utterances("persona"))]
        context = [self.partner_speaker, *get_utterances("src_tokens")[0]]
        return [persona], history, [context]

    def compute_states(self, net_input, batch_index, response):
        """Return the final hidden states of the response's speaker token and of each of its tokens."""
        turns = [*chain(*self.build_segments(net_input, batch_index)), [self.self_speaker, *response]]
        speakers = [
            self.partner_speaker if turn[0] == self.partner_speaker else self.self_speaker
            for turn in turns
            for _ in turn
        ]
        output = self.model(torch.tensor([list(chain(*turns))]), token_type_ids=torch.tensor([speakers]))
        return output.last_hidden_state[0, -len(response) - 1 :]

    def compute_log_probs(self, net_input, batch_index, response):
        states = self.compute_states(net_input, batch_index, response)[:-1]
        return (states @ self.embedding_weight.t()).log_softmax(1)

    def compute_candidate_logits(self, sample, batch_index, head):
        net_input = sample["net_input"]
        candidates = [sample["target"][batch_index], *net_input["distractors"][batch_index]]
        eos_states = [
            self.compute_states(net_input, batch_index, strip_padding(candidate))[-1]
            for candidate in candidates
            if EOS in candidate
        ]
        return head(torch.stack(eos_states))[:, 0]


def strip_padding(tokens):
    return tokens[tokens != PAD].tolist()


def build_pretrained_setup(data, *flags):
    return build_training_setup(data, MODEL, *flags, perturb_parameters=False)


def generate_hypotheses(setup, net_input, **options):
    setup.model.eval()
    generator = setup.task.build_generator([setup.model], Namespace(max_len_b=6, **options))
    return setup.task.inference_step(generator, [setup.model], {"net_input": net_input})


def compute_reference_loss(setup, reference, rrm_source, rrm_alpha):
    """Compute 2 * mean token cross-entropy + mean candidate loss + alpha * sentence mean of (1 - cos)."""
    sample, model, weight = setup.sample, setup.model, reference.embedding_weight
    net_input, token_losses, candidate_losses, distances = sample["net_input"], [], [], []
    for batch_index, target in enumerate(map(strip_padding, sample["target"])):
        states = reference.compute_states(net_input, batch_index, target)[:-1]
        token_losses.append(F.cross_entropy(states @ weight.t(), torch.tensor(target), reduction="none"))
        candidate_logits = reference.compute_candidate_logits(sample, batch_index, model.choice_head)
        candidate_losses.append(-candidate_logits.log_softmax(0)[0])
        segments = [list(chain(*segment)) for segment in reference.build_segments(net_input, batch_index)]
        sources = {"full": [list(chain(*segments))], "part": segments[2:], "divide": segments}[rrm_source]
        heads = model.rrm_head if rrm_source == "divide" else [model.rrm_head]
        cosines = [
            F.cosine_similarity(weight[tokens].sum(0), (head(states).softmax(1) @ weight).sum(0), 0)
            for head, tokens in zip(heads, sources, strict=True)
            if tokens
        ]
        distances.append(1 - torch.stack(cosines).mean())
    return (
        2 * torch.cat(token_losses).mean()
        + torch.stack(candidate_losses).mean()
        + rrm_alpha * torch.stack(distances).mean()
    )


@pytest.mark.parametrize(
    ("model_type", "rrm_source"), [("openai-gpt", "full"), ("gpt2", "part"), ("gpt2", "divide")]
)
def test_criterion_matches_reference_in_loss_and_gradients(persona_data, model_type, rrm_source):
    setup = build_pretrained_setup(
        persona_data(model_type), "--criterion rrm_cross_entropy --rrm-alpha 0.7 --rrm-source", rrm_source
    )
    setup.sample["net_input"]["distractors"][2, 1:] = PAD  # the distractor count may differ between examples
    model, reference = setup.model, ReferenceModel(setup)
    loss, sample_size, _ = setup.criterion(model, setup.sample)
    expected_loss = compute_reference_loss(setup, reference, rrm_source, 0.7)
    torch.testing.assert_close(loss / sample_size, expected_loss)

    head_parameters = [*model.choice_head.parameters(), *model.rrm_head.parameters()]
    parameters = [*model.decoder.parameters(), *head_parameters]
    reference_parameters = [*reference.model.parameters(), *head_parameters]
    gradients = torch.autograd.grad(loss / sample_size, parameters)
    expected_gradients = torch.autograd.grad(expected_loss, reference_parameters)
    # The two models name their parameters differently and may transpose them, so match them by value.
    for reference_parameter, expected in zip(reference_parameters, expected_gradients, strict=True):
        (actual,) = [
            transform(gradient)
            for parameter, gradient in zip(parameters, gradients, strict=True)
            for transform in ((torch.t, torch.clone) if parameter.dim() == 2 else (torch.clone,))
            if torch.equal(transform(parameter), reference_parameter)
            if parameter is reference_parameter or not any(parameter is other for other in head_parameters)
        ]
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("model_type", "flags", "options"),
    [
        ("openai-gpt", "", {"beam": 1}),
        ("gpt2", "--lenpen-offset 5", {"beam": 4, "lenpen": 0.95}),
        ("openai-gpt", "--lenpen-offset 5 --beam-sample-topk 20", {"beam": 4, "lenpen": 0.95}),
        ("gpt2", "--history-turns 0", {"beam": 2, "sampling": True, "sampling_topk": 5}),
        ("gpt2", "", {"beam": 2, "diverse_beam_groups": 2, "diverse_beam_strength": 0}),  # fairseq's search
    ],
)
def test_generator_scores_match_transformers_in_each_search(persona_data, model_type, flags, options):
    setup = build_pretrained_setup(persona_data(model_type), BASELINE, flags)
    with torch.no_grad():  # makes some responses end before the maximum length
        setup.model.source_embedding_weight[EOS] *= 15
    reference, net_input = ReferenceModel(setup), setup.sample["net_input"]
    assert ("history" in net_input) != ("--history-turns" in flags)
    for batch_index, hypotheses in enumerate(generate_hypotheses(setup, net_input, **options)):
        for hypothesis in hypotheses:
            tokens = hypothesis["tokens"]
            log_probs = reference.compute_log_probs(net_input, batch_index, tokens.tolist())
            expected = log_probs.gather(1, tokens[:, None])[:, 0]
            torch.testing.assert_close(hypothesis["positional_scores"], expected, atol=1e-4, rtol=1e-4)
            divisor = ((5 + len(tokens)) / 6) ** 0.95 if "offset" in flags else len(tokens)
            assert hypothesis["score"].item() == pytest.approx(expected.sum().item() / divisor, abs=1e-4)
            if options["beam"] == 1:
                greedy_tokens = log_probs[1:-1].index_fill(1, torch.tensor(PAD), -99).argmax(1)
                assert tokens[1:-1].tolist() == greedy_tokens.tolist()


def test_rrm_rescore_subtracts_criterion_rrm_loss_when_source_is_divided(gpt2_data):
    flags = "--criterion rrm_cross_entropy --rrm-source divide --rrm-rescore"
    baseline, rescoring_setup = (build_pretrained_setup(gpt2_data, flags, weight) for weight in ("0", "2"))
    net_input = baseline.sample["net_input"]
    baseline_hypotheses, rescored_hypotheses = (
        [hypotheses[0] for hypotheses in generate_hypotheses(setup, net_input, beam=1)]
        for setup in (baseline, rescoring_setup)
    )
    total_penalty = sum(
        before["positional_scores"][-1] - after["positional_scores"][-1]
        for before, after in zip(baseline_hypotheses, rescored_hypotheses, strict=True)
    )
    responses = [hypothesis["tokens"] for hypothesis in baseline_hypotheses]
    target = torch.nn.utils.rnn.pad_sequence(responses, batch_first=True, padding_value=PAD)
    inputs = F.pad(target[:, :-1], (1, 0), value=EOS).masked_fill(target == PAD, PAD)
    sample = {"net_input": {**net_input, "prev_output_tokens": inputs}, "target": target, "ntokens": 1}
    torch.testing.assert_close(total_penalty, 2 * baseline.criterion(baseline.model, sample)[2]["rrm_loss"])


def test_bf16_loss_matches_fp32_when_logits_are_far_from_zero(gpt2_data):
    """Shifting every token embedding equally gives logits like GPT-2's, and changes no probability."""
    losses = {}
    for dtype in ("fp32", "bf16"):
        setup = build_pretrained_setup(gpt2_data, BASELINE, "--compute-dtype", dtype)
        with torch.no_grad():
            setup.model.decoder.embed_tokens.weight += 8
            setup.model.decoder.embed_positions.weight -= 16
            setup.model.decoder.layer_norm.bias -= 4
        losses[dtype] = setup.criterion(setup.model, setup.sample)[2]["nll_loss"] / setup.sample["ntokens"]
    assert losses["bf16"].item() == pytest.approx(losses["fp32"].item(), abs=0.05)


def test_truncated_prompts_are_counted_in_training_and_decoding(gpt2_data, caplog):
    setup = build_pretrained_setup(gpt2_data, BASELINE)
    net_input = setup.sample["net_input"]
    history = F.pad(net_input["history"], (0, pretrained.MAX_POSITIONS), value=PAD)
    history[:2, 0] = 9
    history[:2, 0, -1] = EOS
    net_input["history"] = history
    assert setup.criterion(setup.model, setup.sample)[2]["shortened"] == 2
    with caplog.at_level(logging.WARNING):
        assert len(generate_hypotheses(setup, net_input, beam=2, min_len=6)) == len(history)
    assert "2 prompt(s) so far truncated to 48 tokens" in caplog.text


def test_perplexity_command_matches_reference_perplexities_and_hits(data, tmp_path):
    setup = build_pretrained_setup(data, BASELINE)
    reference, dataset = ReferenceModel(setup), setup.task.dataset("valid")
    sample = dataset.collater(list(range(len(dataset))))
    net_input = sample["net_input"]
    pretrained.save_checkpoint(setup, tmp_path / "model.pt")

    def encode_text(text):
        return list(map(setup.task.target_dictionary.index, setup.task.subwords.encode([text])[0]))

    def split_words(text):
        return text.replace(".", " . ").replace("?", " ? ").replace(",", " , ").split()

    text_paths = [path for split in ("train", "valid") for path in data.glob(f"text/{split}.*")]
    word_counts = Counter(word for path in text_paths for word in split_words(path.read_text()))
    first_tokens = {word: encode_text(word)[0] for word in word_counts}
    responses = (data / "text" / "valid.response").read_text().splitlines()
    token_log_probs, word_log_probs, hits = [], [], []
    for batch_index, example_id in enumerate(sample["id"].tolist()):
        target = strip_padding(sample["target"][batch_index])
        log_probs = reference.compute_log_probs(net_input, batch_index, target)
        token_log_probs += log_probs[range(len(target)), target].tolist()
        candidate_logits = reference.compute_candidate_logits(sample, batch_index, setup.model.choice_head)
        hits.append(candidate_logits.argmax().item() == 0)
        response_words = split_words(responses[example_id])
        for word_index, gold_word in enumerate(response_words):
            prefix = encode_text(" ".join(response_words[:word_index]))
            next_token_probs = reference.compute_log_probs(net_input, batch_index, [*prefix, EOS])[-1].exp()
            # Words with the same first token divide its probability by their smoothed counts.
            word_scores = {
                word: next_token_probs[token].item()
                * (word_counts[word] + 5)
                / sum(word_counts[other] + 5 for other in first_tokens if first_tokens[other] == token)
                for word, token in first_tokens.items()
            }
            word_log_probs.append(math.log(word_scores[gold_word] / sum(word_scores.values())))

    command = ("perplexity", data, "--path", tmp_path / "model.pt", "--cpu")
    scores = run_divgen_json(*command)
    for name, log_probs in (("chain-perplexity", token_log_probs), ("word-perplexity", word_log_probs)):
        assert scores[name]["score"] == pytest.approx(math.exp(-sum(log_probs) / len(log_probs)), rel=1e-4)
    assert 0 < sum(hits) < len(hits)
    assert scores["hits@1"]["score"] == pytest.approx(100 * sum(hits) / len(hits))
    assert f"|dictionary:{len(word_counts)}|" in scores["word-perplexity"]["signature"]
    assert "|candidates:4|source:drawn-3-seed-1|history:4|" in scores["hits@1"]["signature"]
    output_without_history = run_divgen(*command, "--history-turns 0").stdout
    assert "|history:0|" in output_without_history
    assert f"{scores['chain-perplexity']['score']:.4f}" not in output_without_history


def test_build_model_rejects_invalid_configuration(persona_data, gpt2_data, joined_data, tmp_path):
    def assert_build_fails(message, *flags, data=gpt2_data):
        with pytest.raises(InputError, match=message):
            build_training_setup(data, MODEL, BASELINE, *flags)

    manifest = json.loads((persona_data("openai-gpt") / "divgen.json").read_text())
    other_model = manifest["subwords"]["pretrained"]
    assert_build_fails("not encoded with the tokenizer of --pretrained", f"--pretrained {other_model}")
    assert_build_fails("cannot open --pretrained", f"--pretrained {tmp_path}")
    pretrained.write_model(tmp_path, "gpt2", activation_function="relu")
    assert_build_fails("has activation_function relu", f"--pretrained {tmp_path}")
    assert_build_fails("--context-turns must be at least 1", "--context-turns 0")
    assert_build_fails("needs --task divgen_dialogue", "--task translation", data=joined_data)
    with pytest.raises(InputError, match="has no next-utterance loss"):
        build_training_setup(gpt2_data, MODEL)
    with pytest.raises(InputError, match="--rrm-source part requires --arch transfertransfo"):
        build_training_setup(joined_data, RRM_TRANSFORMER, "--criterion rrm_cross_entropy --rrm-source part")
