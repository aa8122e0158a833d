import pytest
import torch
from families import mixture
from small_runs import ROUTES, small_experts
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.calibration.layer_inputs import (
    _experts_argument_without_padding,
    inputs_of,
    unpadded_rows,
    without_padding,
)
from dtype_bridge.models.calibration.runner import ModuleCall


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Mixtral", "Llama4"])
def test_padding_does_not_reach_the_experts_or_layers_with_flattened_tokens(family):
    tokens, mask = torch.randint(60, (2, 24)), (torch.arange(24) < 12).long().expand(2, -1)
    logits = []
    for padding in (3, 7):
        batch = {"input_ids": tokens.masked_fill(mask == 0, padding), "attention_mask": mask}
        logits.append(models.convert(mixture(family), "nvfp4", batches=batch)(tokens).logits)
    assert torch.equal(*logits)


MASK = torch.tensor([[1, 2, 0], [0, -1, 1]])
X = torch.arange(30.0).view(2, 3, 5)


@pytest.mark.parametrize("x", [X, X.flatten(0, 1)])
def test_the_rows_of_padding_are_dropped(x):
    assert torch.equal(without_padding(x, {"attention_mask": MASK}), X.view(6, 5)[[0, 1, 4, 5]])


@pytest.mark.parametrize(
    "batch",
    [None, (MASK,), {}, *[{"attention_mask": mask} for mask in (MASK.T, MASK[:0], MASK.tolist())]],
)
def test_without_a_mask_of_its_tokens_a_tensor_stays_whole(batch):
    assert without_padding(X, batch) is X
    assert torch.equal(unpadded_rows(X, batch), X.view(6, 5))


def test_a_scalar_and_a_vector_are_one_row():
    assert unpadded_rows(torch.tensor(3.0), None).tolist() == [[3]]
    assert unpadded_rows(torch.arange(3), None).tolist() == [[0, 1, 2]]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_gives_the_rows_of_all_its_parts():
    nested = torch.nested.nested_tensor([X, X[:1, :2]])
    assert torch.equal(unpadded_rows(nested, None), torch.cat([X.view(6, 5), X[0, :2]]))


def inputs(layer, *args, batch=None, **kwargs):
    return inputs_of(ModuleCall("", layer, args, kwargs, batch))


def test_a_weight_multiplies_the_first_tensor_if_that_is_floating():
    layer = nn.Linear(5, 3)
    for found in inputs(layer, None, X, MASK), inputs(layer, input=X):
        assert list(found) == ["weight"] and found["weight"].x is X
        assert found["weight"].offsets is None
    assert inputs(layer, MASK, X) == inputs(layer, 3) == {}


@pytest.mark.parametrize("weights", [["table"], ["weight", "zoom"], ["zoom"]])
def test_the_input_of_a_registered_layer_with_other_weights_is_unknown(weights):
    class Own(nn.Module):
        pass

    models.register_layer(Own, weights)
    assert inputs(Own(), X) == {}


@pytest.mark.parametrize("real", [torch.ones(11, dtype=torch.bool), torch.arange(11) % 3 > 0])
def test_experts_multiply_their_real_tokens_in_the_order_of_the_experts(real):
    experts, x = small_experts(), torch.randn(11, 6)
    batch = None if real.all() else {"attention_mask": real[None]}
    found = inputs(experts, x, ROUTES[:, None], top_k_weights=torch.ones(11, 1), batch=batch)
    routes, order = ROUTES[real].sort(stable=True)
    rows = x[real][order]
    gate, up = torch.einsum("ti,toi->to", rows, experts.gate_up_proj[routes]).chunk(2, -1)
    assert_close(found["gate_up_proj"].x, rows)
    assert_close(found["down_proj"].x, functional.silu(gate) * up, rtol=1e-4, atol=1e-4)
    assert found["down_proj"].offsets.tolist() == routes.bincount(minlength=5).cumsum(0).tolist()


def test_the_inputs_of_experts_with_a_forward_of_their_own_are_unknown():
    experts = small_experts()
    experts.__class__ = type("Own", (type(experts),), {"forward": lambda self, x: x})
    assert inputs(experts, X) == {}


def test_tokens_that_are_repeated_for_each_expert_lose_their_padding_each_time():
    real, x = torch.tensor([[True, False, False, True]]), torch.arange(12)[:, None]
    assert _experts_argument_without_padding(3, real, x).flatten().tolist() == [0, 3, 4, 7, 8, 11]
    for other in x[:8], x[:, 0], x[:, None]:
        assert _experts_argument_without_padding(3, real, other) is other
