"""Checks the flags and registered names in the manual against the code."""

import argparse
import re

import pytest
from fairseq import options
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.models import ARCH_MODEL_REGISTRY, MODEL_REGISTRY
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_REGISTRY
from fairseq_cli import score

from divgen_fairseq.cli import build_parser
from divgen_fairseq.metrics.registry import METRICS
from tests.support.manual import PAGES, ROOT, list_inline_code, list_table_keys

FLAG_PATTERN = r"(?<![\w-])--[a-z][\w-]*"
THIRD_PARTY_FLAGS = {"--no-deps", "--unsafe_deserialization"}
REMOVED_FLAGS = {"--strengths", "--ngrams", "--lenpens"}  # named by upgrade steps
STOCK_COMPONENTS = ("transformer", "translation", "subword_nmt")


def iter_flags(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from iter_flags(subparser)


def get_component_flags(component):
    parser = argparse.ArgumentParser()
    if config_class := getattr(component, "__dataclass", None):
        options.gen_parser_from_dataclass(parser, config_class())
    elif hasattr(component, "add_args"):
        component.add_args(parser)
    return set(iter_flags(parser))


def get_plugin_names(registry):
    return {name for name, component in registry.items() if component.__module__.startswith("divgen")}


def get_table_flags(page_name):
    return {key.split()[0] for key in list_table_keys(ROOT / "docs" / page_name)}


@pytest.fixture(scope="module")
def known_flags():
    parsers = [
        build_parser(),
        options.get_training_parser(),
        options.get_interactive_generation_parser(),
        options.get_preprocessing_parser(),
        score.get_parser(),
    ]
    flags = {flag for parser in parsers for flag in iter_flags(parser)}
    registries = [MODEL_REGISTRY, TASK_REGISTRY, *(entry["registry"] for entry in REGISTRIES.values())]
    for registry in registries:
        for name in get_plugin_names(registry) | (registry.keys() & STOCK_COMPONENTS):
            flags |= get_component_flags(registry[name])
    flags |= get_component_flags(TASK_REGISTRY["language_modeling"])
    for script in [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/**/*.py")]:
        flags.update(re.findall(rf'add_argument\(\s*"({FLAG_PATTERN})', script.read_text(encoding="utf-8")))
    return flags | THIRD_PARTY_FLAGS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_flags_exist(page, known_flags):
    allowed_flags = known_flags | REMOVED_FLAGS if page.name == "CHANGELOG.md" else known_flags
    assert not set(re.findall(FLAG_PATTERN, " ".join(list_inline_code(page)))) - allowed_flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_inline_python_commands_name_existing_scripts(page):
    for code in list_inline_code(page):
        if match := re.match(r"python (?:-m ((?:benchmarks|examples)\S+)|(\S+\.py))", code):
            module, script = match.groups()
            assert (ROOT / (script or f"{module.replace('.', '/')}.py")).is_file(), code


def test_metrics_table_equals_registry():
    expected = {re.sub(r"^(dist|nbest-dist|repeat-\w+)-\d$", r"\1-N", name) for name in METRICS}
    assert set(list_table_keys(ROOT / "docs/metrics.md")) == expected


def test_decoding_rules_table_equals_translation_task_flags():
    plugin_flags = get_component_flags(TASK_REGISTRY["divgen_translation"])
    plugin_flags -= get_component_flags(TASK_REGISTRY["translation"])
    training_page_flags = {"--compute-dtype", "--eval-metrics", "--eval-tokenize", "--eval-lowercase"}
    assert get_table_flags("decoding.md") == plugin_flags - training_page_flags


def test_dialogue_table_equals_dialogue_task_flags():
    dialogue_flags = get_component_flags(TASK_REGISTRY["divgen_dialogue"])
    expected = dialogue_flags - get_component_flags(TASK_REGISTRY["divgen_translation"])
    assert get_table_flags("dialogue.md") == expected


@pytest.mark.parametrize(
    ("page_name", "registry"), [("models.md", ARCH_MODEL_REGISTRY), ("training.md", CRITERION_REGISTRY)]
)
def test_component_table_equals_registry(page_name, registry):
    table_keys = list_table_keys(ROOT / "docs" / page_name)
    assert {key for key in table_keys if not key.startswith("--")} == get_plugin_names(registry)
