"""Runs `dtype-bridge` in this process."""

import contextlib
import io

import pytest

from dtype_bridge.cli.app import main


def run(*arguments, status=0):
    """Returns what the command prints. With status 2, that is its error."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as caught,
    ):
        main([str(argument) for argument in arguments])
    assert caught.value.code == status, out.getvalue() + err.getvalue()
    return (err if status == 2 else out).getvalue()
