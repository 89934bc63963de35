import dataclasses
import functools
from argparse import Namespace

import pytest
import torch

from divgen_fairseq.adapters.tasks.translation import DivgenTranslationConfig, DivgenTranslationTask
from tests.support import models
from tests.support.building import build_training_setup

FLAGS_BY_ARCHITECTURE = {
    "transformer": f"{models.TRANSFORMER} --decoder-layers 2",
    "pre-norm": f"{models.TRANSFORMER} --encoder-normalize-before --decoder-normalize-before "
    "--decoder-learned-pos --layernorm-embedding --activation-fn gelu --share-all-embeddings",
    "rrm": f"{models.RRM_TRANSFORMER} {models.RRM}",
    "joint": f"{models.JOINT} {models.RRM} --kernel-size-list 3,5",
    "lstm": models.LSTM,
    "convolution": "--arch fconv --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8 "
    "--encoder-layers [(8,3)] --decoder-layers [(8,3)] --dropout 0",
    "adaptive": f"{models.TRANSFORMER} --adaptive-softmax-cutoff 10 --criterion adaptive_loss "
    "--ddp-backend legacy_ddp",
}


class DecodingFixture:
    """A batch, and briefly trained tiny models whose hypotheses differ and end at different steps."""

    def __init__(self, data):
        self.data = data
        self.task = build_training_setup(data, models.LSTM).task
        self.task.load_dataset("train")
        dataset = self.task.dataset("train")
        self.sample = dataset.collater([dataset[index] for index in range(21)])

    @functools.cache  # noqa: B019
    def get_model(self, architecture):
        setup = build_training_setup(self.data, FLAGS_BY_ARCHITECTURE[architecture])
        optimizer = torch.optim.Adam(setup.model.parameters(), 0.02)
        for _ in range(30):
            optimizer.zero_grad()
            setup.criterion(setup.model, self.sample)[0].backward()
            optimizer.step()
        return setup.model.eval()

    def copy_model(self, architecture):
        """Return a copy that a test may modify."""
        model = build_training_setup(self.data, FLAGS_BY_ARCHITECTURE[architecture]).model.eval()
        model.load_state_dict(self.get_model(architecture).state_dict())
        return model

    def build_generator(self, ensemble, use_plugin=True, generator_kwargs=None, **flags):
        field_names = {field.name for field in dataclasses.fields(DivgenTranslationConfig)}
        cfg = DivgenTranslationConfig(**{name: flags.pop(name) for name in field_names & set(flags)})
        task = DivgenTranslationTask(cfg, self.task.src_dict, self.task.tgt_dict) if use_plugin else self.task
        return task.build_generator(
            ensemble,
            Namespace(**{"beam": 3, "max_len_b": 16, **flags}),
            extra_gen_cls_kwargs=generator_kwargs,
        )

    def decode(self, *models_or_names, sample=None, prefix_tokens=None, **flags):
        ensemble = [self.get_model(model) if isinstance(model, str) else model for model in models_or_names]
        return self.build_generator(ensemble, **flags).generate(
            ensemble, sample or self.sample, prefix_tokens=prefix_tokens
        )

    def compute_logits(self, architecture, source, tokens):
        """Compute the [length, vocab] logits of one hypothesis by teacher forcing."""
        source = source[source != self.task.src_dict.pad()][None]
        with torch.no_grad():
            return self.get_model(architecture)(source, torch.tensor([source.size(1)]), tokens.roll(1)[None])[
                0
            ][0]


@pytest.fixture(scope="session")
def decoding(joined_data):
    return DecodingFixture(joined_data)
