"""Sends the extension's kernels to another Python, such as an ARM one under QEMU.

That Python runs this file, and needs only NumPy and its own build of the extension.
"""

import pickle
import subprocess
import sys
from typing import NamedTuple

import numpy as np

KERNELS = "quantize", "dequantize", "repack", "normalize", "multiplies", "instruction_sets"
CLASSES = "Multiplier", "IntegerMultiplier"


class Request(NamedTuple):
    name: str
    arguments: list  # Tensors travel as arrays of their bytes.
    keywords: dict
    multiplier: tuple | None  # A class and its arguments, if `name` is one of its methods.


def mapped(function, arguments):
    return [mapped(function, x) if isinstance(x, list) else function(x) for x in arguments]


def arrays_in(arguments):
    for x in arguments:
        if isinstance(x, list):
            yield from arrays_in(x)
        elif isinstance(x, np.ndarray):
            yield x


def serve():
    import _C

    def capsule(x):
        return x.__dlpack__() if isinstance(x, np.ndarray) else x

    while sys.stdin.buffer.peek():
        name, arguments, keywords, multiplier = pickle.load(sys.stdin.buffer)
        owner = _C if multiplier is None else getattr(_C, multiplier[0])(*multiplier[1:])
        result = getattr(owner, name)(*mapped(capsule, arguments), **keywords)
        pickle.dump((result, list(arrays_in(arguments))), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def connect(extension, command):
    """Replaces the kernels of `extension` with those of the Python that `command` starts."""
    import torch

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([*command, __file__], **pipes)

    def bytes_of(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()

    def remote(name, multiplier=None):
        def call(*arguments, **keywords):
            sent = mapped(bytes_of, arguments)
            pickle.dump(tuple(Request(name, sent, keywords, multiplier)), server.stdin)
            server.stdin.flush()
            result, written = pickle.load(server.stdout)
            for ours, theirs in zip(arrays_in(sent), written, strict=True):
                ours[:] = theirs
            return result

        return call

    class Multiplier:
        def __init__(self, *arguments):
            self.arguments = arguments

        def __getattr__(self, name):
            return remote(name, (type(self).__name__, *self.arguments))

    vars(extension).update({name: remote(name) for name in KERNELS})
    vars(extension).update({name: type(name, (Multiplier,), {}) for name in CLASSES})


if __name__ == "__main__":
    serve()
