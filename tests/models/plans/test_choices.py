import re
import warnings

import pytest
import scipy.linalg
import torch
from helpers import sqnr
from networks import Function, llama, mlp
from small_runs import entry_of, linears, small_llama
from torch import nn

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.plans import choices
from dtype_bridge.models.plans.inventory import Reservation, Survey
from dtype_bridge.tensors.schemes import PRESETS


def test_a_layer_that_cannot_be_rotated_is_named():
    with pytest.warns(UserWarning, match="so these are not: 1"):
        models.plan(nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 8)), "fp8", rotate=32)


@pytest.mark.slow
def test_a_rotated_layer_multiplies_the_rotated_operands_and_keeps_its_weights_meaning():
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(5, 64)
    w = layer.weight.detach().clone()
    left, right = (db.quantize(db.hadamard(t, 32), "mxfp8").dequantize() for t in (x, w))
    models.convert(layer, "mxfp8", activations="mxfp8", rotate=32)
    torch.testing.assert_close(layer(x), left @ right.T)
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    assert sqnr(w, layer.weight) > 28 and sqnr(w, models.restore(layer).weight) > 28


def test_a_state_dict_does_not_load_under_another_rotation():
    rotated, plain = (models.convert(nn.Linear(64, 8), "fp8", rotate=size) for size in (32, None))
    with pytest.raises(RuntimeError, match="rotate"):
        plain.load_state_dict(rotated.state_dict())


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("size", [2, 32, 256])
def test_the_transform_is_scipys_matrix_on_each_run(size, axis):
    x, signs = torch.randn(512, 512).double(), torch.randn(size).sign()
    matrix = signs[:, None] * torch.from_numpy(scipy.linalg.hadamard(size)) / size**0.5
    blocks = torch.block_diag(*[matrix.double()] * (512 // size))
    expected = x @ blocks if axis == -1 else blocks.T @ x
    torch.testing.assert_close(db.hadamard(x, size, axis, signs), expected)
    torch.testing.assert_close(db.hadamard(db.hadamard(x, size, axis), size, axis), x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((12,), "power of two"),
        ((16,), "no multiple"),
        ((8, 2), "no axis"),
        ((8, 1, torch.ones(4)), "signs"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(db.ArgumentError, match=message):
        db.hadamard(torch.ones(2, 24), *arguments)


def tree():
    def block():
        return nn.ModuleDict({"gate": nn.Linear(32, 4), "gate_proj": nn.Linear(32, 32)})

    layers = nn.ModuleList(block() for _ in range(11))
    return nn.ModuleDict({"model": nn.ModuleDict({"layers": layers, "conv": nn.Conv1d(8, 8, 1)})})


def left(plan):
    return {name for name, entry in plan.layers.items() if entry.scheme is None}


FIRST = {"model.layers.1.gate", "model.layers.1.gate_proj"}


GATES = {f"model.layers.{n}.gate" for n in range(11)}


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("layers.1", FIRST),
        ([" model.layers.1. "], FIRST),
        (["gate"], GATES),
        (["layers.*.gate"], GATES),
        (["*.1.*"], FIRST),
        ([r"re:.*\.gate$"], GATES),
        ([re.compile(r"s\.1$")], FIRST),
        ([nn.Conv1d], {"model.conv"}),
        (["conv.weight"], {"model.conv"}),
    ],
)
def test_skip_matches_on_dot_boundaries_and_covers_children(skip, expected):
    assert left(models.plan(tree(), "fp8", skip=skip)) == expected


def test_the_last_override_wins_and_skip_wins_over_all():
    overrides = {"layers": "int8", "gate": {"scheme": "mxfp4", "activations": "mxfp8"}, "2": None}
    plan = models.plan(tree(), "nvfp4", ["layers.1"], overrides, scale_rule="search")
    chosen = {name: (str(e.scheme), e.scale_rule) for name, e in plan.layers.items()}
    assert chosen["model.layers.0.gate_proj"] == ("int8", None)
    assert chosen["model.layers.0.gate"] == ("mxfp4", "search")
    assert chosen["model.conv"] == ("nvfp4", "search")
    assert left(plan) == FIRST | {"model.layers.2.gate", "model.layers.2.gate_proj"}


def test_idle_patterns_and_large_weights_are_reported():
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(512, 512, device="meta"))
    with pytest.warns(UserWarning) as caught:
        text = str(models.plan(model, "fp8", skip=["lm_haed"]))
    assert "'lm_haed' matches nothing" in text and "1.weight_ih_l0 of LSTM" in text
    assert len(caught) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "nvpf4"}, "Did you mean 'nvfp4'"),
        ({"scheme": "int32"}, "plain dtype must be"),
        ({"scale_rule": "floor"}, "scale_rule is 'nearest'"),
        ({"skip": ["re:("]}, "not a valid pattern"),
        ({"skip": [3]}, "A pattern is"),
        ({"overrides": {"0": "fp9"}}, "override for '0'"),
        ({"overrides": {"0": {"sheme": "fp8"}}}, "Did you mean 'scheme'"),
        ({"groups": ["0", "3"]}, "list of lists"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        models.plan(mlp(), **{"scheme": "fp8"} | options)


def test_a_tied_head_is_left_unless_asked_for():
    model = llama()
    assert models.plan(model, "fp8").layers["lm_head"].reason == "tied to model.embed_tokens"
    assert not left(models.plan(model, "fp8", overrides={"lm_head": "int8_row"}))
    assert left(models.plan(model, "fp8", overrides={"model": "int8"})) >= {"model.embed_tokens"}
    assert len(left(models.plan(model, "fp8", embeddings=True, skip="lm_head"))) == 2
    with pytest.raises(db.DTypeBridgeError, match="lm_head shares its weight"):
        models.plan(model, "fp8", overrides={"lm_head": "int8", "embed_tokens": "fp8"})


FP8, INT8 = PRESETS["fp8"], PRESETS["int8"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "W4AFP8", "FP8_DYNAMIC", "NVFP4A16"]
)
def test_a_pairs_name_means_what_it_does_in_compressed_tensors(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    def described(scheme):
        return scheme and (db.info(scheme.element).bits, scheme.block, scheme.zero_point)

    def theirs(arguments):
        return arguments and (
            arguments.num_bits,
            (arguments.group_size or -1,),
            not arguments.symmetric,
        )

    preset = preset_name_to_scheme(name, [])
    choice = choices.choice_of({"scheme": f" {name.replace('_', '-')} "})
    assert described(choice["scheme"]) == theirs(preset.weights)
    assert described(choice["activations"]) == theirs(preset.input_activations)


def test_options_are_read_and_a_pairs_own_inputs_may_be_repeated():
    options = {
        "scheme": "mxfp4",
        "compute": "fp16",
        "scale_rule": " Floor",
        "rotate": 8,
        "activations": None,
    }
    read = {"scheme": PRESETS["mxfp4"], "compute": torch.float16, "scale_rule": "floor"}
    assert choices.choice_of(options) == options | read
    assert choices.choice_of({"scale_rule": "floor"}) == {"scale_rule": "floor"}
    assert choices.spelled_out("w8a8", db.Scheme("int8", -1)) == ("int8_row", "int8_row")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"scheme": "W4A16", "activations": "fp8"},
            "means unquantized inputs. For fp8 inputs, give int4_group",
        ),
        ({"scheme": "W8A8", "activations": "fp8"}, "W8A8 means int8_row inputs"),
        ({"scheme": "W4A4"}, "does not say which formats.* W4A16, "),
        ({"scheme": "bf16", "scale_rule": "up"}, "has no scales"),
        ({"overrides": ["0"]}, "overrides maps patterns to schemes"),
        (
            {"overrides": {"0": {"scale_rule": "floor"}}},
            "override for '0'.*scale_rule is 'nearest'",
        ),
        ({"groups": [3]}, "list of lists"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(db.ArgumentError, match=message):
        models.plan(mlp(), **{"scheme": "fp8"} | options)


def test_a_pattern_reaches_a_layer_by_any_of_its_names_in_the_models_order():
    model = linears("z", "b.fc", "a")
    model.alias = model.b
    selection = choices.Selection(Survey(model))
    assert selection.covered({"a", "alias", "z"}) == ["z", "b.fc", "a"]


def test_a_pattern_that_matches_no_module_is_tried_on_the_names_on_disk_and_in_vllm():
    model = linears("q_proj", "k_proj", "o_proj")
    assert left(models.plan(model, "fp8", skip="qkv_proj")) == {"q_proj", "k_proj"}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("a", [INT8, None, INT8]), ("strict", [FP8, INT8, None]), ("a.*", [INT8] * 3)],
)
def test_a_reserved_layer_is_overridden_by_its_own_name_or_if_it_allows_by_a_parents(
    pattern, expected
):
    reserved = {"a.strict": Reservation("why"), "a.lax": Reservation("why", must_be_named=False)}
    survey = Survey(linears("a.usual", "a.strict", "a.lax"))
    chosen, *_ = choices.choose(survey, {"scheme": FP8}, (), {pattern: "int8"}, reserved)
    assert [choice.get("scheme") for choice in chosen.values()] == expected


def test_an_override_for_one_layer_of_a_tie_holds_for_the_others_but_not_for_a_plain_module():
    model = linears("a", "b")
    model.b.weight = model.a.weight
    assert {
        entry.scheme for entry in models.plan(model, "fp8", overrides={"b": "int8"}).layers.values()
    } == {INT8}
    model.other = Function(None)
    model.other.table = model.a.weight
    reasons = [
        entry.reason for entry in models.plan(model, "fp8", overrides={"b": "int8"}).layers.values()
    ]
    assert reasons == ["tied to other.table", "tied to a"]


@pytest.mark.parametrize(
    ("scheme", "skip", "reason"),
    [("fp8", "z", ""), ("bf16", "z", "tied to z.bias"), ("bf16", (), "")],
)
def test_a_plain_dtype_needs_every_holder_of_the_bias_converted(scheme, skip, reason):
    model = nn.ModuleDict(
        {name: nn.Linear(4, 3, bias=name != "plain") for name in ("m", "z", "plain")}
    )
    model.z.bias = model.m.bias
    layers = models.plan(model, scheme, skip=skip).layers
    assert (layers["m"].reason, layers["plain"].reason) == (reason, "")


def test_a_layer_takes_as_much_of_the_choice_as_it_can():
    model = linears("fc", "first", "second")
    model.second.weight = model.first.weight
    model.table, model.attention = nn.Embedding(3, 32), nn.MultiheadAttention(32, 2)
    with pytest.warns(
        UserWarning, match="so these are not: first, second, table, attention.out_proj.$"
    ):
        plan = models.plan(model, "fp8", activations="int8", rotate=32, embeddings=True)
    taken = [(entry.scheme, entry.activations, entry.rotate) for entry in plan.layers.values()]
    assert taken == [(FP8, INT8, 32), *[(FP8, INT8, None)] * 2, *[(FP8, None, None)] * 2]
    reason = models.plan(model, "bf16", rotate=32).layers["attention.out_proj"].reason
    assert reason == "MultiheadAttention needs it in its own dtype"


def test_a_converted_layer_that_is_skipped_says_what_it_stays():
    model = models.convert(linears("a", "b"), "int8")
    assert models.plan(model, "fp8", skip="a").layers["a"].reason == "skipped, and stays int8"


@pytest.mark.parametrize(
    ("groups", "options", "expected"),
    [
        ([["q", "k"]], {}, ["a.q", "a.q", "b.q", "b.q"]),
        ([["b.k", "a.q"]], {}, ["b.k", None, None, "b.k"]),
        ([["b.k", "q", "a.k"]], {}, ["a.q", "a.q", "b.k", "b.k"]),
        ([["a"], ["b.k"]], {}, ["a.q", "a.q", None, "b.k"]),
        (
            [["q", "k"]],
            {"overrides": {"a.q": "fp8_row", "b.q": "bf16"}},
            [None, "a.k", None, "b.k"],
        ),
    ],
)
def test_patterns_make_one_group_or_one_under_each_parent(groups, options, expected):
    plan = models.plan(linears("a.q", "a.k", "b.q", "b.k"), "fp8", groups=groups, **options)
    assert [entry.group for entry in plan.layers.values()] == expected


def test_only_a_patterns_own_rotation_reaches_a_language_models_layers_with_a_bias():
    model = small_llama(num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.k_proj.bias = nn.Parameter(torch.zeros(32))

    def rotations(model, **options):
        layers = models.plan(model, "fp8", rotate=16, **options).layers
        return [entry.rotate for name, entry in layers.items() if re.search("[qkvo]_proj", name)]

    overrides = {"self_attn": "int8", "q_proj": {"rotate": 8}}
    with pytest.warns(UserWarning, match=r"not rotated: [\w.]+k_proj. An override"):
        assert rotations(model, overrides=overrides, skip="v_proj") == [8, None, None, 16]
    with pytest.warns(UserWarning, match="has a bias"):
        assert rotations(model) == [None, None, None, 16]
    with warnings.catch_warnings(action="error"):
        assert rotations(attention) == [16] * 4


@pytest.mark.parametrize(
    ("scheme", "advice"),
    [("int4", "int4_group"), ("int3", "int4_group"), ("fp4", "nvfp4 or mxfp4")]
    + [(scheme, None) for scheme in ("int5", "e2m3", "int4_group", "bf16")],
)
def test_one_scale_for_four_bits_or_fewer_gets_a_note(scheme, advice):
    notes = choices.coarse_scales({"fc": entry_of(**choices.choice_of({"scheme": scheme}))})
    assert [re.search("Use (.*), with", note)[1] for note in notes] == ([advice] if advice else [])


@pytest.mark.parametrize(
    ("sizes", "skip", "ending"),
    [
        ([1024 * 1024 - 1], (), None),
        ([3, 1024 * 1024], (), "inner.w1 of Function stays unconverted."),
        ([2_000_000] * 2, (), "inner.w0 of Function stays unconverted, and so do 1 more like it."),
        ([2_000_000] * 4, (), "inner.w0 of Function stays unconverted, and so do 3 more like it."),
        ([2_000_000], "inner", None),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_weight_of_a_million_values_that_is_no_layers_gets_a_note(sizes, skip, ending):
    weights = {f"w{n}": torch.empty(size, device="meta") for n, size in enumerate(sizes)}
    model = nn.ModuleDict({"inner": Function(None, **weights), "lazy": nn.LazyLinear(3)})
    expected = [f"The large weight {ending} models.register_layer adds a kind of layer."]
    assert list(models.plan(model, "fp8", skip).notes) == (expected if ending else [])


def test_a_layer_whose_forward_was_replaced_gets_a_note_unless_it_is_skipped():
    model = linears("a", "b.fc", "c")
    model.clipped = nn.Embedding(3, 3, max_norm=1)
    model.a.forward = model.b.fc.forward = torch.relu
    with pytest.warns(UserWarning, match="replaced the forward: a.$") as caught:
        models.plan(model, "fp8", skip="b")
    assert caught[0].filename == __file__
