"""Sends the extension's kernels to another Python, such as an ARM one under QEMU.

That Python runs this file, and needs only NumPy and its own build of the extension.
"""

import pickle
import subprocess
import sys
from typing import NamedTuple

import numpy as np

KERNELS = "quantize", "dequantize", "repack", "normalize", "multiplies", "instruction_sets"
CLASSES = "Multiplier", "IntegerMultiplier", "CacheLayout", "CacheAttention"


class Request(NamedTuple):
    name: str
    arguments: list  # Tensors travel as arrays of their bytes.
    keywords: dict
    owner: dict | None  # How to make the object, if `name` is one of its methods.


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

    def made(x):
        """A dict describes an object of one of the extension's classes."""
        if not isinstance(x, dict):
            return x
        keywords = {name: made(value) for name, value in x["keywords"].items()}
        return getattr(_C, x["class"])(*x["arguments"], **keywords)

    while sys.stdin.buffer.peek():
        name, arguments, keywords, description = pickle.load(sys.stdin.buffer)
        owner = _C if description is None else made(description)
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

    def remote(name, owner=None):
        def call(*arguments, **keywords):
            sent = mapped(bytes_of, arguments)
            pickle.dump(tuple(Request(name, sent, keywords, owner)), server.stdin)
            server.stdin.flush()
            result, written = pickle.load(server.stdout)
            for ours, theirs in zip(arrays_in(sent), written, strict=True):
                ours[:] = theirs
            return result

        return call

    class RemoteObject:
        def __init__(self, *arguments, **keywords):
            described = {name: getattr(x, "description", x) for name, x in keywords.items()}
            class_name = type(self).__name__
            self.description = {"class": class_name, "arguments": arguments, "keywords": described}

        def __getattr__(self, name):
            return remote(name, self.description)

    vars(extension).update({name: remote(name) for name in KERNELS})
    vars(extension).update({name: type(name, (RemoteObject,), {}) for name in CLASSES})


if __name__ == "__main__":
    serve()
