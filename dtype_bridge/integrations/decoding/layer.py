"""One attention layer's quantized keys and values."""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from dtype_bridge._compat.torch import assert_without_waiting, keep_address_when_compiled
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

OTHER_USE = (
    "This model computes with the keys between its cache and its attention, as latent and "
    "differential attention do. KVCache cannot serve it."
)


# `is_pending` is true from a KVCache's update until the attention that follows it.
NEW_KEYS = threading.local()


def require(condition: Tensor, message: str) -> None:
    """Raises ArgumentError unless the condition, a tensor of one boolean, holds.

    Reading it would wait for a GPU or break a trace, so there it becomes an asynchronous assertion.
    """
    can_be_read = condition.is_cpu and is_eager(condition)
    if not can_be_read:
        assert_without_waiting(condition, message)
    elif not condition:
        raise ArgumentError(message)


class NewKeys:
    """What a KVCache's `update` returns where other caches return the tensor of all keys.

    It carries the new keys and values to our attention function, which stores them in `layer`.
    """

    def __init__(self, layer: "KVCacheLayer", keys: Tensor, values: Tensor) -> None:
        self.layer = layer
        self.keys = keys
        self.values = values

    def __getattr__(self, name: str) -> Any:
        """Refuses any use as a tensor. Private names are only missing, as Python probes them."""
        raise AttributeError(name) if name.startswith("_") else ArgumentError(OTHER_USE)

    def __getitem__(self, index: object) -> Tensor:
        raise ArgumentError(OTHER_USE)


class KVCacheLayer(CacheLayerMixin):
    """Each sequence's keys lie at the start of its row, with no padding among them."""

    is_compileable = True
    is_croppable = True
    is_sliding = False  # It keeps every key, so its masks are those of a whole sequence.
    keys: QuantizedTensor  # type: ignore[assignment]
    values: QuantizedTensor  # type: ignore[assignment]
    lengths: Tensor  # [batch]: how many keys each sequence has stored.
    seen: Tensor  # The tokens that transformers has passed, padding included.
    is_token: Tensor  # [batch, capacity]: which of those were no padding.

    def __init__(
        self,
        capacity: int,
        scheme: Scheme,
        window: int | None,
        scales: tuple[Tensor, Tensor] | None,
        checks_mask: bool,
    ) -> None:
        """`capacity` is in tokens, and `window` is the sliding window, or None to see all keys.

        `scales` has the calibrated FP8 scale of the keys and that of the values, or is None. Each
        is one number, or one for each head.
        """
        super().__init__()
        self.capacity = capacity
        self.scheme = scheme
        self.window = window
        self.scales = scales
        self.checks_mask = checks_mask  # One layer does so for all that share its mask.

    def _blank(self, like: Tensor, calibrated: Tensor | None) -> QuantizedTensor:
        """Returns a zeroed cache, [batch, heads, capacity, size], for keys or values like `like`.

        `calibrated` is their FP8 scale, one or one for each head. It is None if there is none.
        """
        batch, heads, _, size = like.shape
        zeros = like.new_zeros(batch, heads, self.capacity, size)
        scale = torch.ones(1) if calibrated is None else calibrated.flatten()
        scale = scale.to(like.device, torch.float32, copy=True)
        if self.scheme.global_scale:
            # NVFP4 holds up to 6 * 448 times its global scale, and FP8 448 times its scale. So the
            # FP8 scale covers the calibrated range here too, six times over.
            return quantize(zeros, self.scheme, global_scale=scale.max())
        if self.scheme.block:  # Each token gets its own scales when it is written.
            return quantize(zeros, self.scheme)
        if len(scale) == 1:
            return quantize(zeros, self.scheme, scale=scale[0])
        # Each head has a scale, which is repeated for each sequence.
        return quantize(zeros, self.scheme, scale=scale.repeat(batch, 1), batch_dims=2)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Allocates the cache for the batch, heads, size and device of these keys and values."""
        if torch.compiler.is_compiling():
            self._allocate(key_states, value_states)
            return
        # A tensor made in inference mode could not be written to outside of that mode.
        with torch.inference_mode(False), torch.no_grad():
            self._allocate(key_states, value_states)

    def _allocate(self, key_states: Tensor, value_states: Tensor) -> None:
        """Makes the empty cache for this batch, at addresses that a compiled step may rely on."""
        key_scale, value_scale = self.scales or (None, None)
        self.batch_size = key_states.shape[0]
        self.device = key_states.device
        self.keys = self._blank(key_states, key_scale)
        self.values = self._blank(value_states, value_scale)
        self.lengths = torch.zeros(self.batch_size, dtype=torch.int32, device=self.device)
        self.seen = torch.zeros((), dtype=torch.int64, device=self.device)
        self.is_token = self.seen.new_zeros(self.batch_size, self.capacity, dtype=torch.bool)
        bookkeeping = self.lengths, self.seen, self.is_token
        for tensor in *tensors_of(self.keys), *tensors_of(self.values), *bookkeeping:
            if tensor is not None:
                keep_address_when_compiled(tensor)
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tensor]:
        """Returns the new keys, wrapped for our attention function to store, and the values.

        Only that function sees the mask, which tells the tokens from the padding. The first call
        allocates the cache.
        """
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        NEW_KEYS.is_pending = True
        return NewKeys(self, key_states, value_states), value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns how many keys a mask spans, and the offset of the first."""
        return self.capacity, 0

    def get_seq_length(self) -> Any:
        return self.seen if self.is_initialized else 0

    def get_max_length(self) -> int:
        return self.capacity

    def reset(self) -> None:
        if self.is_initialized:
            self.lengths.zero_()
            self.seen.zero_()

    def crop(self, tokens_to_remove: int) -> None:
        """Forgets the last tokens. As for transformers' static cache, the count is negative."""
        if tokens_to_remove > 0:
            raise ArgumentError(f"crop(-n) removes n tokens, so {tokens_to_remove} removes none.")
        if self.is_initialized:
            self.seen.add_(tokens_to_remove).clamp_(min=0)
            # `seen` counts padding and `lengths` does not, so the real tokens are counted anew.
            is_kept = torch.arange(self.capacity, device=self.device) < self.seen
            self.lengths.copy_((self.is_token & is_kept).sum(1))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Reorders the sequences in place, so that a compiled step keeps its addresses."""
        if self.is_initialized:
            order = beam_idx.to(self.device)
            self.keys.copy_(self.keys[order])
            self.values.copy_(self.values[order])
            self.lengths.copy_(self.lengths[order])
            self.is_token.copy_(self.is_token[order])

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps only these sequences, in new tensors."""
        if self.is_initialized:
            chosen = torch.as_tensor(indices, device=self.device)
            self.keys = self.keys[chosen]
            self.values = self.values[chosen]
            self.lengths = self.lengths[chosen]
            self.is_token = self.is_token[chosen]
            self.batch_size = len(self.lengths)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))
