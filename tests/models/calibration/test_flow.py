import dataclasses
import types
from types import SimpleNamespace

import pytest
import torch
from helpers import sqnr
from networks import Function
from outliers import outlier_norm, smoothed_only
from small_runs import stage_of
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from dtype_bridge import models
from dtype_bridge.models.calibration.flow import Flow, FlowObserver


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(y := self.norm(x)) + y,
        lambda self, x: self.fc(self.norm(x).tanh()),
        lambda self, x: self.fc(self.norm(x)) + self.norm.weight,
        lambda self, x: self.fc(self.norm(x)) + self.fc(x),
        lambda self, x: self.fc(self.norm(x).flip(-1)),
    ],
)
def test_a_norm_that_anything_else_reads_is_not_smoothed(forward):
    model, x = Function(forward, norm=nn.LayerNorm(32), fc=nn.Linear(32, 32)), torch.randn(64, 32)
    model.norm.weight.data[::8] = 10
    expected = model(x)
    with pytest.warns(UserWarning, match="Nothing was smoothed"):
        models.convert(model, "int8_row", batches=[x], smooth=True)
    assert sqnr(expected, model(x)) > 35


@dataclasses.dataclass
class Outputs:
    embedding: torch.Tensor
    logits: torch.Tensor


@pytest.mark.parametrize("container", [Outputs, types.SimpleNamespace])
@pytest.mark.parametrize("run", [lambda model, x: model(x), lambda model, x: model(x).logits])
def test_a_norm_whose_output_is_returned_is_not_smoothed(container, run):
    def forward(self, x):
        embedding = self.norm(x)
        return container(embedding=embedding, logits=self.head(embedding))

    model, x = Function(forward, norm=outlier_norm(), head=nn.Linear(64, 8)), torch.randn(256, 64)
    expected = model(x).embedding
    with pytest.warns(UserWarning, match="Nothing was smoothed"):
        smoothed_only(model, [x], run=run)
    assert torch.equal(model(x).embedding, expected)


def observed(forward, batches=None, through_products=True, modules=None, **more):
    layers = {"norm": nn.LayerNorm(6), "a": nn.Linear(6, 6), "b": nn.Linear(6, 6)}
    model = Function(forward, **layers | more)
    stage = stage_of(model, batches or [torch.randn(4, 6)], modules=modules)
    observer = FlowObserver(stage, through_products)
    stage.runner.run([observer])
    return observer


@pytest.mark.parametrize(
    ("between", "passes"),
    [
        (lambda y: y.relu().view(2, 2, 6).contiguous().to(torch.float64).float(), True),
        (lambda y: functional.dropout(y, 0.5, False).reshape(y.shape).to(y.dtype), True),
        (lambda y: torch.ones(6) * y * torch.ones(len(y), 1), True),
        (lambda y: y.view(3, 8).view(4, 6), False),
        (lambda y: y.view(8, 3).view(4, 6), False),
        (lambda y: y * y, False),
        (lambda y: y + 1, False),
        (lambda y: y.T.T, False),
        (lambda y: torch.ones(4, 6).type_as(y), False),
    ],
)
def test_a_scale_passes_only_through_what_keeps_it(between, passes):
    flow = observed(lambda self, x: self.a(between(self.norm(x))).tanh()).flow
    assert flow.sources == {"a": {"norm" if passes else None}}
    assert flow.escaped == ({"a"} if passes else {"a", "norm"}) and not flow.read


@pytest.mark.parametrize(
    ("through_products", "source", "escaped"), [(True, "b", {"a", "c"}), (False, None, {*"abc"})]
)
def test_in_a_product_the_last_factor_carries_the_scale(through_products, source, escaped):
    def forward(self, x):
        return self.c(self.a(x) * self.b(x))

    flow = observed(forward, through_products=through_products, c=nn.Linear(6, 3)).flow
    assert (flow.sources["c"], flow.escaped) == ({source}, escaped)


def test_an_output_escapes_to_a_norm_to_another_stage_and_to_the_caller():
    def forward(self, x):
        self.norm(self.a(x))
        self.elsewhere(self.b(x))
        self.d(x)
        return SimpleNamespace(y=self.c(x))

    more = {"c": nn.Linear(6, 3), "d": nn.Linear(6, 3), "elsewhere": nn.Identity()}
    flow = observed(forward, modules={"", "norm", *"abcd"}, **more).flow
    assert flow.escaped == {"a", "b", "c"}


def test_in_a_block_what_the_run_returns_escapes():
    flow = observed(lambda self, x: self.a(self.b(x)), modules={"a"}).flow
    assert (flow.sources, flow.escaped) == ({"a": {None}}, {"a"})


def test_a_parameter_that_is_used_outside_its_module_is_noted_but_not_one_whose_shape_is():
    def forward(self, x):
        return self.b(self.a(self.norm(x))).view(-1, self.a.weight.shape[0]) + self.b.bias

    assert observed(forward).flow.read == {"b"}


def test_a_users_hook_on_a_source_is_a_use_of_its_output():
    norm = nn.LayerNorm(6)
    norm.register_forward_hook(lambda module, args, output: output + 1)
    flow = observed(lambda self, x: self.a(self.norm(x)), norm=norm).flow
    assert flow.sources == {"a": {None}} and "norm" in flow.escaped


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubling(6, 6),
        lambda: nn.Conv1d(4, 4, 1),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
        lambda: nn.LayerNorm((4, 6)),
        lambda: nn.LayerNorm(6, elementwise_affine=False),
        lambda: nn.PReLU(6),
    ],
)
def test_only_a_stock_linear_layer_or_a_norm_with_a_gain_is_a_source(make):
    flow = observed(lambda self, x: self.a(self.other(x)), other=make()).flow
    assert flow.sources == {"a": {None}} and not flow.offsets


def test_an_embedding_is_no_source():
    flow = observed(lambda self, x: self.a(self.b(x)), [torch.arange(3)], b=nn.Embedding(3, 6)).flow
    assert flow.sources == {"a": {None}}


class OwnNorm(Function):
    pass


@pytest.mark.parametrize(
    ("norm", "offset"),
    [
        (lambda self, x: x * self.weight + self.bias, 0),
        (lambda self, x: x * (1 + self.weight) + self.bias, 1),
        (lambda self, x: x * self.weight**1.005, 0),
        (lambda self, x: x * self.weight**1.01, None),
        (lambda self, x: x * (2 + self.weight), None),
        (lambda self, x: x * self.weight + 0.001 * x.sign(), 0),
        (lambda self, x: x * self.weight.clamp(max=3), None),
        (lambda self, x: x * self.weight.clamp(max=4), 0),
        (lambda self, x: x * self.weight.flip(0), None),
        (lambda self, x: x * 0, None),
        (lambda self, x: (x * self.weight)[:, :4], None),
    ],
)
def test_a_norms_offset_is_found_by_trying_gains_of_1_2_and_4(norm, offset):
    norm = OwnNorm(norm, weight=torch.full([6], 0.7), bias=torch.full([6], 5.0))
    flow = observed(lambda self, x: self.norm(x), [torch.rand(3, 4, 6)[0] + 1], norm=norm).flow
    assert flow.offsets == {"norm": offset}
    assert_close([norm.weight.data, norm.bias.data], [torch.full([6], 0.7), torch.full([6], 5.0)])


@pytest.mark.parametrize(
    "call", [lambda f, x: f(x, x), lambda f, x: f(x, gate=x), lambda f, x: f(x=x)]
)
def test_a_norm_that_takes_more_than_one_plain_argument_has_no_offset(call):
    norm = OwnNorm(lambda self, x, gate=None: x * self.weight, weight=torch.ones(6))
    assert observed(lambda self, x: call(self.norm, x), norm=norm).flow.offsets == {"norm": None}


def test_squares_add_up_over_real_tokens_and_epsilon_is_the_coarsest_dtypes():
    def forward(self, x, **_):
        return self.a(x), self.b(x.half()), self.a(input=2 * x)

    x = torch.randn(2, 4, 6)
    batches = [x[0], {"x": x[1], "attention_mask": torch.tensor([1, 1, 1, 0])}]
    flow = observed(forward, batches, b=nn.Linear(6, 3).half()).flow
    assert_close(flow.input_squares["a"], 5 * x.view(8, 6)[:7].square().sum(0))
    assert flow.epsilon == 2**-10


def test_a_batch_is_a_witness_if_it_is_the_first_to_reach_a_source():
    def forward(self, names, x):
        return [getattr(self, name)(x.add_(1)) for name in names]

    batches = [(names, torch.zeros(6)) for names in (["a", "norm"], ["a"], ["norm", "b"], ["b"])]
    check_batches = observed(forward, batches).check_batches
    assert [(names, x.sum()) for names, x in check_batches] == [
        (["a", "norm"], 0),
        (["norm", "b"], 0),
    ]


def test_merging_joins_what_each_rank_saw():
    def flow(own, squares, epsilon):
        sources, names = {"fc": {"both", own}}, {"both", own}
        offsets = {"both": 0.0, own: 1.0}
        return Flow(sources, {"fc": torch.tensor(squares)}, offsets, names, {own, "fc"}, epsilon)

    merged = Flow()
    assert merged.epsilon == 0
    merged.merge(flow("a", 3, 0.5))
    merged.merge(flow("b", 4, 0.25))
    names, offsets = {"both", "a", "b"}, {"both": 0, "a": 1, "b": 1}
    assert merged == Flow({"fc": names}, {"fc": 7}, offsets, names, {"a", "b", "fc"}, 0.5)
