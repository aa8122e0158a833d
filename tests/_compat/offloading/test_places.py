"""New tensors for the disk go into files of our own."""

from unittest import mock

import safetensors.torch
from converted_models import X
from torch.testing import assert_close

from dtype_bridge._compat.offloading import places


def test_each_write_gets_a_new_file_in_our_one_folder_which_alone_is_discarded(tmp_path):
    (tmp_path / "users").touch()
    files, strided = places.SpillFiles(), X.clone().requires_grad_().T
    first, second = files.write(str(tmp_path), {"a": strided}), files.write(str(tmp_path), {"b": X})
    assert first != second and first.parent == second.parent and first.parent.parent == tmp_path
    assert_close(safetensors.torch.load_file(first), {"a": X.T})
    for _ in range(2):
        files.discard()
    assert [file.name for file in tmp_path.iterdir()] == ["users"]


def test_the_folder_goes_when_the_process_ends(tmp_path):
    with mock.patch.object(places.atexit, "register") as register:
        places.SpillFiles().write(str(tmp_path), {"a": X})
    (remove, *arguments), keywords = register.call_args
    for _ in range(2):
        remove(*arguments, **keywords)
    assert not [*tmp_path.iterdir()]
