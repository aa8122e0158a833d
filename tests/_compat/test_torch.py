"""torch still has the private names that are used, and they do what is expected of them."""

import itertools
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from converted_models import (
    X,
)
from networks import Function
from offloaded_models import CPU
from private_names import dotted_names
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import _common_utils as fsdp
from torch.torch_version import TorchVersion

import dtype_bridge as db
from dtype_bridge._compat import torch as compat


def test_fsdp_names_its_child_as_expected():
    assert fsdp.FSDP_WRAPPED_MODULE in compat.WRAPPER_CHILDREN


def test_torch_still_has_every_name_that_is_used():
    assert all(pkgutil.resolve_name(name) is not None for name in dotted_names("torch"))


OWNERS = {
    "_version _base": lambda: torch.zeros(1),
    "_schema": lambda: torch.ops.aten.add.Tensor,
    "_modules _parameters _buffers _non_persistent_buffers_set _version _apply": nn.Module,
    "_forward_hooks _forward_pre_hooks _forward_hooks_always_called": nn.Module,
    "_save_to_state_dict _load_from_state_dict": nn.Module,
    "_reversed_padding_repeated_twice _conv_forward": lambda: nn.Conv1d(1, 1, 1),
    "_output_padding": lambda: nn.ConvTranspose1d(1, 1, 1),
    "_orig_mod": lambda: torch.compile(nn.ReLU(), backend="eager"),
    "_checkpoint_wrapped_module": lambda: checkpoint_wrapper(nn.ReLU()),
    "_dynamo_marked_constant": lambda: torch.compiler.assume_constant_result(lambda: None),
}
ATEN = torch.ops.aten


@pytest.mark.parametrize("names", OWNERS)
def test_the_object_still_has(names):
    owner = OWNERS[names]()
    assert [name for name in names.split() if not hasattr(owner, name)] == []


def test_a_real_tensor_is_read_unseen_by_a_tracer_and_a_fake_one_has_no_number():
    real = torch.tensor(1.0)
    with FakeTensorMode():
        assert compat.real_number(compat.untraced_view(real, torch.int32)) == 0x3F800000
        assert compat.real_number(torch.ones(())) is None
    assert compat.real_number(real.to("meta")) is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_every_way_of_observing_a_call_is_noticed():
    seen = []

    def look(x):
        seen.append((compat.is_observed(), compat.is_in_forward_mode()))
        return x

    look(X), torch.vmap(look)(X), torch.jit.trace(look, X, check_trace=False)
    for context in FakeTensorMode(), forward_ad.dual_level():
        with context:
            look(X)
    assert seen == [(False, False), *[(True, False)] * 3, (True, True)]


def test_an_operator_says_which_tensors_it_writes_to():
    assert [
        compat.is_writing_operator(each) for each in (ATEN.add_.Tensor, ATEN.add.Tensor, torch.add)
    ] == [True, False, False]
    assert compat.written_arguments(ATEN.add.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert compat.written_arguments(ATEN._foreach_add_.List, (["a", "b"], ["c"]), {}) == ["a", "b"]


@pytest.mark.parametrize(
    ("version", "is_mended"),
    [("2.9.0", False), ("2.13.1", False), ("2.14", True), ("2.15.0", True)],
)
def test_what_torch_2_14_mended_is_known_by_the_version(version, is_mended, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert compat.scaled_mm_keeps_global_scales_apart() == is_mended
    assert compat.cutlass_row_scaling_writes_any_dtype() == is_mended
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda major: (major, 0))
    cases = itertools.product([False, True], [1, 2, 4], [9, 10, 11, 12])
    wrong = [
        (is_cuda, size, major)
        for is_cuda, size, major in cases
        if compat.may_get_one_query_wrong(
            SimpleNamespace(is_cuda=is_cuda, itemsize=size, device=major)
        )
    ]
    assert wrong == ([] if is_mended else [(True, 2, 10), (True, 2, 11)])


def test_small_wrappers_give_what_torch_does():
    a, b = torch.randint(-9, 9, (2, 24, 24), dtype=torch.int8)
    assert torch.equal(compat.int8_matmul(a, b), a.int() @ b.int())
    assert compat.version_of(torch.ones(1).neg_().neg_()) == 2
    assert (
        compat.suggest_memory_format(torch.ones(2, 3, 5, 7).movedim(-1, 1)) == torch.channels_last
    )
    assert compat.padding_of(nn.Conv2d(1, 1, 3, padding=(1, 2))) == (2, 2, 1, 1)
    assert compat.output_padding_of(nn.ConvTranspose1d(1, 1, 3, 4), torch.ones(1, 1, 2), [10]) == [
        3
    ]
    relu = nn.ReLU()
    assert (
        compat.uncompiled(torch.compile(relu, backend="eager")) is relu is compat.uncompiled(relu)
    )
    assert [compat.specialized(each) for each in ([1, 2], None, "a", 2.5)] == [
        (1, 2),
        None,
        "a",
        2.5,
    ]
    assert (
        compat.constant_for_compiler(lambda: 0)._dynamo_marked_constant
        and not compat.is_exporting()
    )
    compat.keep_address_when_compiled(a)
    assert a._dynamo_static_input_type


def test_both_forms_of_checkpointing_are_noticed():
    def look(x):
        seen.append((compat.has_saved_tensor_hooks(), compat.checkpointing_state() != outside))
        return x.sin()

    seen, outside = [], compat.checkpointing_state()
    look(X)
    for reentrant in False, True:
        torch.utils.checkpoint.checkpoint(look, X.clone().requires_grad_(), use_reentrant=reentrant)
    assert seen == [(False, False), (True, True), (False, True)]


def test_a_forward_is_told_from_its_hooks_and_from_outside():
    def look(*arguments):
        seen.append(compat.is_read_by_a_forward())

    seen, model = [], Function(lambda self: self.child(), child=Function(look))
    model.child.register_forward_pre_hook(look)
    look(), model()
    with mock.patch.object(torch.compiler, "is_compiling", lambda: True):
        look()
    assert seen == [False, False, True, True]


def test_a_modules_own_tensors_leave_out_none_and_its_children():
    layer = nn.Linear(3, 3, bias=False)
    layer.register_buffer("table", X, persistent=False)
    layer.child = nn.Linear(1, 1)
    assert list(compat.own_tensors(layer)) == ["weight", "table"]
    assert compat.tensors_named(layer, ["table", "weight", "other"]) == [X, layer.weight, None]
    tables = (
        compat.parameters_of,
        compat.buffers_of,
        compat.children_of,
        compat.unsaved_buffer_names,
    )
    assert [list(table(layer)) for table in tables] == [
        ["weight", "bias"],
        ["table"],
        ["child"],
        ["table"],
    ]


def test_hooks_are_removed_without_their_handles():
    module, ours, theirs = nn.ReLU(), lambda *arguments: None, lambda *arguments: None
    for hook in ours, theirs:
        module.register_forward_pre_hook(hook, with_kwargs=hook is ours)
        module.register_forward_hook(hook, always_call=hook is ours)
        module.register_state_dict_post_hook(hook)
    compat.remove_forward_hooks(module, lambda hook: hook is ours)
    compat.remove_state_dict_hook(module, ours)
    left = (
        *compat.forward_pre_hooks_of(module),
        *compat.forward_hooks_of(module),
        *module._state_dict_hooks.values(),
    )
    assert left == (theirs,) * 3
    assert not module._forward_hooks_always_called and not module._forward_pre_hooks_with_kwargs


def test_a_module_with_storage_hooks_is_moved_saved_and_loaded_through_them():
    class Hooked(compat.ModuleWithStorageHooks, nn.Sequential):
        def _dtype_bridge_metadata(self):
            return super()._dtype_bridge_metadata() | {"ours": 7}

        def _dtype_bridge_load(self, state, prefix, report):
            self.seen = prefix, report.metadata["ours"]
            super()._dtype_bridge_load(state, prefix, report)

    hooked = Hooked(nn.Linear(3, 3))
    hooked.gain = nn.Parameter(torch.ones(1))
    assert hooked.half() is hooked and hooked.gain.dtype == hooked[0].bias.dtype == torch.float16
    model = nn.ModuleDict({"part": hooked})
    state = model.state_dict()
    state["part.gain"] = torch.zeros(1)
    model.load_state_dict(state)
    assert hooked.seen == ("part.", 7) and hooked.gain == 0


def test_a_tensor_without_memory_has_its_outlines_layout_and_is_told_when_it_is_made_a_parameter():
    class Hollow(compat.TensorWithoutMemory):
        __torch_dispatch__ = classmethod(lambda *arguments: NotImplemented)

    hollow = Hollow.shaped_like(torch.empty(3, 5, dtype=torch.int8, device="meta").T[1:], CPU)
    assert (
        hollow.shape,
        hollow.stride(),
        hollow.storage_offset(),
        hollow.dtype,
        hollow.device,
    ) == ((4, 3), (1, 5), 1, torch.int8, CPU)
    hollow._a_note = hollow.tag = 3
    assert hollow._a_note == hollow.tag == 3
    with pytest.raises(NotImplementedError):
        setattr(hollow, compat.PARAMETER_FLAG, True)


@pytest.mark.parametrize(
    ("given", "dtype"), [([], torch.bfloat16), ([None, torch.float16], torch.float16)]
)
def test_a_scaled_product_on_meta_has_the_rows_of_the_left_and_the_columns_of_the_right(
    given, dtype
):
    arguments = [torch.empty(3, 5, device="meta"), torch.empty(2, 5, 7, device="meta"), *given]
    y = compat.scaled_product_on_meta(ATEN._scaled_mm_v2.default, arguments)
    assert (y.shape, y.dtype) == ((3, 7), dtype)
    assert compat.scaled_product_on_meta(ATEN.mm.default, arguments) is None


@pytest.mark.parametrize(
    ("settings", "patches"),
    [
        ({}, {}),
        (
            {"mode": "reduce-overhead", "options": {"debug": 1}},
            {"triton.cudagraphs": True, "debug": 1},
        ),
        (
            {"mode": "reduce-overhead", "options": {"triton.cudagraphs": 0}},
            {"triton.cudagraphs": 0},
        ),
    ],
)
def test_inductor_gets_the_modes_settings_and_then_the_options(settings, patches):
    with mock.patch("torch._inductor.compile_fx.compile_fx") as compile_fx:
        compat.compile_with_inductor("module", [], **settings)
    compile_fx.assert_called_once_with("module", [], config_patches=patches)


def test_a_compiled_graph_may_read_an_unwritable_copy_and_write_only_to_others():
    def function(x, writes):
        protected = compat.unwritable_when_compiled(x, "Hands off.")
        return (protected[0] if writes else protected[0] * x.size(0)).neg_()

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert torch.equal(compiled(X, False), -8 * X[0])
    with pytest.raises((db.ArgumentError, RuntimeError), match="Hands off"):
        compiled(X, True)


def test_a_node_knows_that_it_was_erased():
    graph = fx.Graph()
    kept, erased = graph.placeholder("a"), graph.placeholder("b")
    graph.erase_node(erased)
    assert not compat.is_erased(kept) and compat.is_erased(erased)


def test_cudas_functions_are_looked_up_only_at_the_call(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 3, raising=False)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda device: 10 * device, raising=False
    )
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: True, raising=False)
    assert (compat.current_cuda_device(), compat.current_raw_stream(2), compat.is_capturing()) == (
        3,
        20,
        True,
    )
