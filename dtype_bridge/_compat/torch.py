"""torch's private functions, and what differs between its versions."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.autograd.forward_ad
import torch.utils._python_dispatch
import torch.utils._pytree
from torch import Tensor, nn

from dtype_bridge.dtypes.errors import ArgumentError

# Every call asks these, and their public forms take several times as long.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
are_algorithms_deterministic = torch._C._get_deterministic_algorithms
is_cudnn_deterministic = torch._C._get_cudnn_deterministic
float32_precision = torch._C._get_fp32_precision_getter

are_function_transforms_active = torch._C._are_functorch_transforms_active
assert_without_waiting = torch._assert_async
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
HigherOrderOperator = torch._ops.HigherOrderOperator
current_dispatch_mode = torch.utils._python_dispatch._get_current_dispatch_mode
function_mode_stack = torch.overrides._get_current_function_mode_stack

GetAttrKey = torch.utils._pytree.GetAttrKey
PARAMETER_FLAG = "_is_param"  # A subclass with this attribute set counts as an nn.Parameter.
register_pytree_node = torch.utils._pytree.register_pytree_node
tree_flatten = torch.utils._pytree.tree_flatten
tree_leaves = torch.utils._pytree.tree_leaves
tree_map = torch.utils._pytree.tree_map
tree_map_only = torch.utils._pytree.tree_map_only


def untraced_view(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Views a real tensor unseen by a tracer, which then takes the view as its constant."""
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        return tensor.view(dtype)


def real_number(tensor: Tensor) -> float | None:
    """Reads a tensor of one value unseen by a tracer. Returns None for a meta or fake one."""
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return None
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        return tensor.item()


def is_in_forward_mode() -> bool:
    """Whether forward-mode autograd is on. Outside a `dual_level` context, the level is -1."""
    return torch.autograd.forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a dispatch mode, a function transform, jit.trace or forward-mode autograd is on."""
    is_transformed = count_dispatch_modes() or are_function_transforms_active() or is_jit_tracing()
    # The last test is that of `is_in_forward_mode`: the level is -1 while that mode is off.
    return bool(is_transformed) or torch.autograd.forward_ad._current_level >= 0


def suggest_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def writes_to_an_argument(operator: Callable[..., Any]) -> bool:
    assert isinstance(operator, torch._ops.OpOverload)
    return operator._schema.is_mutable


def is_writing_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload) and writes_to_an_argument(function)


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


# torch's CPU build lacks the next three, so they are looked up at the call.
def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def current_raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def is_capturing() -> bool:
    """Whether the current stream is being captured into a CUDA graph."""
    return torch._C._cuda_isCurrentStreamCapturing()


def scaled_mm_keeps_global_scales_apart() -> bool:
    """Whether concurrent calls of `scaled_mm` can safely have different global scales.

    Before 2.14, torch keeps the product of the two operands' global scales in one buffer for all
    streams and devices.
    """
    return torch.__version__ >= "2.14"


def keep_address_when_compiled(tensor: Tensor) -> None:
    """Marks the tensor's address as fixed, so that torch.compile's CUDA graphs may write to it."""
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(tensor)


def may_get_one_query_wrong(q: Tensor) -> bool:
    """Whether torch's attention may give a wrong result if `q` has a single query row.

    Before 2.14, torch sends such 16-bit calls to faulty cuDNN plans on compute capability 10 or 11.
    """
    if not q.is_cuda or q.itemsize != 2 or torch.__version__ >= "2.14":
        return False
    major_capability, _ = torch.cuda.get_device_capability(q.device)
    return major_capability in (10, 11)


def cutlass_row_scaling_writes_any_dtype() -> bool:
    """Whether the CUTLASS kernel of `scaled_mm` for row scales honours the output's dtype.

    Before 2.14, it writes bfloat16 into whatever output it is given.
    """
    return torch.__version__ >= "2.14"


def version_of(tensor: Tensor) -> int:
    """Returns how often the tensor's memory has been written to."""
    return tensor._version


def has_saved_tensor_hooks() -> bool:
    # The True is `ignore_is_tracing`: the hooks are reported even while a compiler traces.
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def checkpointing_state() -> tuple[object, bool]:
    """Returns what changes on the way into torch.utils.checkpoint, in either of its forms.

    That is the innermost saved-tensor hooks, which the non-reentrant form installs, and whether
    forward-mode gradients are enabled, which the reentrant form's autograd.Function turns off.
    """
    # The True is `ignore_is_tracing`: the hooks are reported even while a compiler traces.
    saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return saved_tensor_hooks, torch._C._is_fwd_grad_enabled()


_FORWARD_METHODS = {"forward", "forward_features", "forward_head", "encode", "decode", "predict"}
_CALLERS_OF_HOOKS = "_call_impl", "new_forward"  # torch's, and that of accelerate and diffusers.


def is_read_by_a_forward() -> bool:
    """Whether the caller runs within a module's forward, and not in one of its hooks.

    It walks up the stack. Within a forward, it meets a method such as `forward` or `encode` first.
    Within a hook, it first meets the function that calls hooks. While compiling, it returns True.
    """
    if torch.compiler.is_compiling():
        return True
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name not in _CALLERS_OF_HOOKS:
        if frame.f_code.co_name in _FORWARD_METHODS:
            return True
        frame = frame.f_back
    return False


# A module's own tables. Unlike the public iterators, they keep None and can be changed in place.
CHILDREN, PARAMETERS, BUFFERS = MODULE_TABLES = "_modules", "_parameters", "_buffers"


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def tensors_named(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """Returns these of the module's own parameters and buffers, with None for any that it lacks."""
    parameters = module._parameters
    buffers = module._buffers
    return [parameters[name] if name in parameters else buffers.get(name) for name in names]


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's parameters and buffers, without its children's."""
    tables = [*module._parameters.items(), *module._buffers.items()]
    return {name: tensor for name, tensor in tables if tensor is not None}


def unsaved_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_hooks_of(module: nn.Module) -> Collection[Callable[..., object]]:
    return module._forward_hooks.values()


def forward_pre_hooks_of(module: nn.Module) -> Collection[Callable[..., object]]:
    return module._forward_pre_hooks.values()


def remove_forward_hooks(module: nn.Module, is_unwanted: Callable[[object], bool]) -> None:
    """Removes the unwanted forward hooks and pre-hooks.

    It needs no handles, which are gone in a copy of the module.
    """
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]
            # torch keeps a hook's options in tables of their own, under the same key.
            module._forward_hooks_always_called.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def remove_state_dict_hook(module: nn.Module, hook: object) -> None:
    hooks = module._state_dict_hooks
    for key in [key for key, registered in hooks.items() if registered is hook]:
        del hooks[key]


class LoadReport(NamedTuple):
    """The arguments that torch gives a module besides the state dict and its prefix."""

    metadata: dict[str, Any]
    strict: bool
    missing_keys: list[str]
    unexpected_keys: list[str]
    errors: list[str]


class ModuleWithStorageHooks(nn.Module):
    """Gives names of our own to the methods by which a module is moved, cast, saved and loaded."""

    def _dtype_bridge_transform(self, function: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """Applies `function` to the module's tensors. `to`, `half` and the like end up here."""
        super()._apply(function, recurse)

    def _dtype_bridge_metadata(self) -> dict[str, Any]:
        """Returns what to add to the metadata of a state dict."""
        return {}

    def _dtype_bridge_load(self, state: dict[str, Any], prefix: str, report: LoadReport) -> None:
        """Loads the module's own tensors for `load_state_dict`, and adds problems to `report`."""
        super()._load_from_state_dict(state, prefix, *report)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._dtype_bridge_transform(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Saves as torch does, and adds ours to the module's metadata, if any is kept."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {})
        module_name = prefix[:-1]  # A prefix ends in a dot.
        metadata.get(module_name, {}).update(self._dtype_bridge_metadata())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *report: Any) -> None:
        self._dtype_bridge_load(state_dict, prefix, LoadReport(*report))


class TensorWithoutMemory(Tensor):
    """A tensor that has a shape, a dtype and a device. Its subclass runs every operator on it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped_like(cls, outline: Tensor, device: torch.device) -> Self:
        """Returns one with the shape, strides, offset and dtype of `outline`, on this device."""
        layout = outline.shape, outline.stride(), outline.storage_offset()
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=outline.dtype, device=device)

    def become_parameter(self) -> None:
        """Turns this object into an ordinary Parameter, in place.

        It is called on the result of `nn.Parameter(tensor)`, which would otherwise keep this class.
        """
        raise NotImplementedError

    def __setattr__(self, name: str, value: object) -> None:
        if name == "_is_param":  # `nn.Parameter(tensor)` sets this on a tensor subclass.
            self.become_parameter()
        else:
            super().__setattr__(name, value)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the tensors that a call of an operator writes to."""
    declared = operator._schema.arguments
    names = [argument.name for argument in declared]
    value_by_name = dict(zip(names, args, strict=False)) | kwargs
    written = [value_by_name.get(argument.name) for argument in declared if argument.is_write]
    return tree_leaves(written)  # An argument may be a list of tensors.


# The children through which torch.compile, activation checkpointing and FSDP hold a module.
WRAPPER_CHILDREN = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
# A subclass that replaces one of these computes something else than its base does.
COMPUTING_METHODS = "forward", "_conv_forward"


def uncompiled(model: nn.Module) -> nn.Module:
    """Returns the module inside torch.compile's wrapper, or else the module itself."""
    return getattr(model, "_orig_mod", model)


def padding_of(convolution: Any) -> list[int]:
    """Returns a convolution's padding as `functional.pad` takes it."""
    return convolution._reversed_padding_repeated_twice


def output_padding_of(convolution: Any, x: Tensor, output_size: list[int] | None) -> list[int]:
    """Returns the output padding with which a transposed convolution gives that size."""
    geometry = convolution.stride, convolution.padding, convolution.kernel_size
    rank = len(convolution.stride)
    return convolution._output_padding(x, output_size, *geometry, rank, convolution.dilation)


def is_exporting() -> bool:
    """Whether torch.export is tracing. In 2.11, torch's own function says so for compile too."""
    return torch.compiler._is_exporting_flag


def scaled_product_on_meta(operator: Any, arguments: Sequence[Any]) -> Tensor | None:
    """Returns an empty result for `scaled_mm` or `scaled_grouped_mm` on meta tensors.

    Returns None for any other operator. Their own meta kernels are missing in torch 2.11, or
    refuse what its CUDA kernels take.
    """
    if operator.__name__ not in ("_scaled_mm_v2.default", "_scaled_grouped_mm_v2.default"):
        return None
    left, right = arguments[:2]
    # The only dtype among the arguments is the result's, and it may be left out.
    dtype = next((each for each in arguments if isinstance(each, torch.dtype)), torch.bfloat16)
    return left.new_empty(len(left), right.shape[-1], dtype=dtype)


def compile_with_inductor(
    module: nn.Module, inputs: list[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """Does what torch.compile's own backend does, with its `mode` and `options`."""
    from torch._inductor import compile_fx, list_mode_options

    patches = list_mode_options(mode or "default") | (options or {})
    return compile_fx.compile_fx(module, inputs, config_patches=patches)  # type: ignore[arg-type, return-value]


Function = TypeVar("Function", bound=Callable[..., Any])


def constant_for_compiler(function: Function) -> Function:
    """Has torch.compile call the function while it traces, and take the result as a constant.

    It does what `torch.compiler.assume_constant_result` does, without importing the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def specialized(value: Any) -> Any:
    """Replaces a symbolic number by its concrete value, on which the tracer then guards.

    A list or tuple of numbers comes back as a tuple. None and strings come back unchanged.
    """
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, list | tuple):
        return tuple([guard_scalar(number) for number in value])
    return value if value is None or isinstance(value, str) else guard_scalar(value)


def _written_tensors(module: torch.fx.GraphModule) -> list[Tensor]:
    """Returns the fake tensors of a traced graph and its subgraphs that are written in place."""
    # Subgraphs, such as the branches of torch.cond, are submodules.
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    fake_results = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    written = []
    for x in tree_leaves(fake_results):
        is_dense = isinstance(x, Tensor) and x.layout == torch.strided
        has_version_counter = is_dense and not x.is_inference()
        if has_version_counter and x._version > 0:  # Each write raises it.
            written.append(x)
    return written


def _refuse_writes(context: Any) -> None:
    """Makes compiling fail if the graph writes to the `copy` of `unwritable_when_compiled`.

    Dynamo calls this as it traces that function, whose locals it reads by name. The check runs on
    the graph once that is whole.

    `context` is Dynamo's ComptimeContext. The error is an ArgumentError with that function's
    `message`.
    """
    copy_storage = context.get_local("copy").as_fake().untyped_storage()
    message = context.get_local("message").as_python_constant()

    def check(module: torch.fx.GraphModule) -> None:
        if any(x.untyped_storage() is copy_storage for x in _written_tensors(module)):
            raise ArgumentError(message)

    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    graph_being_built = tracer.output
    graph_being_built.add_graph_finalizer(check)


def unwritable_when_compiled(values: Tensor, message: str) -> Tensor:
    """Returns a copy. Compiling fails with the message if the graph writes to it or to a view."""
    from torch._dynamo.comptime import comptime

    copy = values.clone()  # `_refuse_writes` reads `copy` and `message` by these names.
    comptime(_refuse_writes)
    return copy
