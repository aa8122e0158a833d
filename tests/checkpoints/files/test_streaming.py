"""A file that is written a tensor at a time is the one that safetensors writes."""

import pytest
import torch
from files import fp4
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.checkpoints.files.streaming import writing


def write_all(file, tensors):
    with writing(file, {name: t.to("meta") for name, t in tensors.items()}) as write_tensor:
        for name, tensor in tensors.items():
            write_tensor(name, tensor)


@pytest.mark.parametrize("name_length", range(1, 9))
def test_the_bytes_are_those_of_safetensors_own_writer(tmp_path, name_length):
    tensors = {
        "z" * name_length: torch.randn(3, 5),
        "pairs": fp4(2, 3, 5)[0].view(torch.float4_e2m1fn_x2),
        "half": torch.randn(7).half(),
        "scalar": torch.tensor(3.0),
        "empty": torch.ones(0, 3),
        "long": torch.arange(3),
    }
    write_all(tmp_path / "ours", tensors)
    save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_views_are_written_with_their_values(tmp_path):
    matrix, complex_values = torch.randn(3, 5), torch.randn(4, dtype=torch.complex64)
    tensors = {"transposed": matrix.T, "one": matrix[:1, 2], "offset": matrix[1]}
    tensors |= {"conjugate": complex_values.conj(), "negated": complex_values.conj().imag}
    write_all(tmp_path / "file", tensors)
    assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("file", "outline", "message"),
    [
        ("file", {"a": torch.eye(2).to_sparse()}, "it cannot hold a"),
        ("file", {"__metadata__": torch.ones(1)}, "it cannot hold __metadata__"),
        ("file", {"a": torch.ones(1, dtype=torch.complex128)}, "a: "),
        ("absent/file", {}, ".*No such file"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, file, outline, message):
    with (
        pytest.raises(CheckpointError, match=f"^file could not be written: {message}"),
        writing(tmp_path / file, outline),
    ):
        pass


@pytest.mark.parametrize("tensor", [torch.ones(2), torch.ones(4), torch.ones(3).int()])
def test_a_tensor_unlike_its_outline_is_not_written(tmp_path, tensor):
    with (
        writing(tmp_path / "file", {"a": torch.ones(3)}) as write_tensor,
        pytest.raises(AssertionError),
    ):
        write_tensor("a", tensor)
