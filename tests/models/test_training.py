"""Ten steps of SGD here and in PyTorch, on fresh exports. The table in docs/training.md prints with `-s`."""

import numpy as np
import pytest
import transformers

import jaxonnx
from tests.fixtures.training_networks import NETWORKS, converted, made, trained_in_pytorch
from tests.models.zoo import BERT_INPUTS, SENTENCES, Outputs
from tests.training import LEARNING_RATE, ROUTES, distances, trained

# The files that have lost a fact.
LOST = {("resnet", "default"), ("resnet", "torchscript"), ("flow", "torchscript")}
LOST |= {("language_model", "torchscript"), ("minilm", "torchscript")}


def minilm():
    options = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "add_pooling_layer": False}
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", **options)
    ids, mask, types = SENTENCES(1).values()
    return Outputs(model, BERT_INPUTS, ["last_hidden_state"]).train(), [np.where(mask, ids, 0), mask, types]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", [*NETWORKS, "minilm"])
def test_ten_steps_end_where_pytorchs_do(name, route):
    module, inputs = minilm() if name == "minilm" else made(name)
    frozen = ["early.*"] if name == "resnet" and route != "module" else []  # no file records that
    model = jaxonnx.load(converted(module, inputs, route), weight_names="modules", frozen=frozen)
    found = distances(trained(model, inputs), trained_in_pytorch(module, inputs, LEARNING_RATE))
    known = [distance for distance in found.values() if distance is not None]
    print(f"\n{name}, {route}: {max(known):.0e} over {len(known)} of {len(found)} tensors")
    assert (len(known) == len(found) and max(known) < 1e-4) == ((name, route) not in LOST)
