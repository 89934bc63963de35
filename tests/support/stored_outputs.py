"""The outputs of a stored dataset and its checkpoint.pt, as JSON values."""

import json

import pytest
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import GenerationConfig

import divgen_fairseq  # noqa: F401
from divgen_fairseq.datasets.layout import load_subwords
from divgen_fairseq.fileio.text import read_lines
from tests.support.dialogues import read_examples
from tests.support.divgen import run_divgen_json


def compute_stored_outputs(directory):
    manifest, checkpoint = (
        json.loads((directory / "divgen.json").read_text()),
        str(directory / "checkpoint.pt"),
    )
    models, _, task = checkpoint_utils.load_model_ensemble_and_task([checkpoint], {"data": str(directory)})
    task.load_dataset("valid", task_cfg=task.cfg)
    dataset, to_string = task.dataset("valid"), task.target_dictionary.string
    batch = dataset.collater([dataset[index] for index in range(len(dataset))])
    generator = task.build_generator([models[0].eval()], GenerationConfig(beam=2, max_len_b=14))
    actual = task.inference_step(generator, models, batch)
    batch_indices = batch["id"].argsort().tolist()
    sources = read_lines(directory / "text" / f"valid.{manifest['source']}")
    outputs = {
        "subwords": list(map(" ".join, load_subwords(directory).encode(sources))),
        "targets": [
            to_string(batch["target"][index], extra_symbols_to_ignore={1}) for index in batch_indices
        ],
        "hypotheses": [to_string(actual[index][0]["tokens"]) for index in batch_indices],
        "scores": [round(float(actual[index][0]["score"]), 5) for index in batch_indices],
    }
    if manifest.get("kind") == "dialogue":
        example = vars(read_examples(directory, "valid")[-1])
        outputs["last_example"] = {
            "query": example.pop("context"),
            "reply": example.pop("response"),
            **example,
        }
        perplexities = run_divgen_json("perplexity", directory, "--cpu --path", directory / "checkpoint.pt")
        outputs["perplexity"] = {name: {"score": result["score"]} for name, result in perplexities.items()}
    return outputs


def assert_contains_expected(actual, expected, path="the output"):
    """Assert recursive equality, except for additional keys in `actual` and CPU-dependent rounding."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} is missing {key}"
            assert_contains_expected(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains_expected(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4), path
    else:
        assert actual == expected, path
