"""What is kept between calls and between processes."""

import gc
import os
import stat
import weakref
from concurrent.futures import ThreadPoolExecutor

import described
import pytest
import torch
from cases import BF16, meta
from helpers import ROOT, python

import dtype_bridge as db
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.routes.cudnn.staging import staged_operands
from dtype_bridge.graphs.runtime import disk
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.tensors.row_buckets import bucket


def test_few_buckets_serve_every_size_and_pad_little():
    sizes = range(1, 4097)
    assert len({bucket(rows) for rows in sizes}) <= 32
    assert all(rows <= bucket(rows) <= max(128, 1.25 * rows) for rows in sizes)
    assert buckets.buckets_up_to(4096) == sorted({bucket(rows) for rows in sizes})


def test_the_cache_tells_apart_what_a_kernel_depends_on(empty_cache):
    x, room = torch.ones(8, 8), torch.ones(65)
    for a in (
        x,
        x.clone(),
        x.mT,
        room[1:].view(8, 8),
        db.quantize(x, "fp8"),
        db.quantize(x, "fp8_row"),
    ):
        db.matmul(a, x)
    assert len(CACHE.calls[False]) == 5


def test_memory_is_bounded_serves_threads_and_keeps_a_cards_kernels(empty_cache, monkeypatch):
    monkeypatch.setattr(CACHE.calls[False], "limit", 50)
    monkeypatch.setattr(CACHE.choices[False], "limit", 50)
    CACHE.choices[True].keep("tuned", "a GPU's kernel")
    sizes = [n // 2 + 1 for n in range(300)]
    sums = ThreadPoolExecutor(8).map(lambda n: db.matmul(torch.ones(n), torch.ones(n)), sizes)
    assert list(sums) == sizes
    assert len(CACHE.calls[False]) == len(CACHE.choices[False]) == 50
    assert "tuned" in CACHE.choices[True]


def test_a_call_keeps_no_operand_alive():
    w = db.quantize(torch.ones(8, 32), "nvfp4")
    db.linear(torch.ones(32), w)
    kept, w = weakref.ref(w.data), None
    gc.collect()
    assert kept() is None


def bound(x, w):
    """The buffers that cuDNN would be given on b200."""
    with described.interpreting() as launches:
        _, run = next(described.cudnn_runs(db.graph(db.linear, x, w)._problem, ["b200"]))
        run((x, w, None, None, None), None)
    return list(launches[0].values())


def test_ready_operands_are_bound_with_no_copy():
    x, w = (db.quantize(torch.randn(128, 64), "mxfp4", swizzle=True) for _ in "xw")
    own = x.data, x.scale, w.data, w.scale
    assert [t.data_ptr() for t in bound(x, w)[:4]] == [t.data_ptr() for t in own]


def test_a_fused_output_feeds_the_next_product_with_no_pass_between():
    x, w = (db.quantize(torch.randn(n, 64), "mxfp8") for n in (200, 64))
    with described.interpreting():
        problem = db.graph(db.linear, x, w, out_scheme="mxfp8")._problem
        (y,) = next(described.cudnn_runs(problem, ["b200"]))[1]((x, w, None, None, None), None)
    assert [t.data_ptr() for t in bound(y, w)[:2]] == [y.data.data_ptr(), y.scale.data_ptr()]


def test_a_staged_view_is_bound_at_its_own_address():
    x = torch.ones(4, 8)
    (staged,) = staged_operands((x.to("meta"),))
    assert staged.then(lambda t: t[2:]).buffer((x,)).data_ptr() == x[2:].data_ptr()


@pytest.mark.slow
def test_a_process_that_is_forked_while_a_thread_chooses_a_kernel_does_not_hang():
    code = """
        import os, signal, threading, torch, dtype_bridge as db
        from unittest import mock
        from dtype_bridge.graphs.ops.matmul import Linear

        def pause(*arguments, real=Linear.padded):
            if threading.current_thread() is not threading.main_thread():
                paused.set(), forked.wait()
            return real(*arguments)

        torch.set_num_threads(1)
        x, statuses = torch.ones(4, 8), []
        for rows, name in enumerate(["padded", "products"], 1):
            paused, forked, real = threading.Event(), threading.Event(), getattr(Linear, name)
            with mock.patch.object(Linear, name, lambda *given: pause(*given, real=real)):
                thread = threading.Thread(target=db.linear, args=(x, db.quantize(x[:rows], "fp8")))
                thread.start(), paused.wait()
                if os.fork() == 0:
                    signal.alarm(20)
                    os._exit(int(db.linear(x[0, :3], x[:1, :3]).item() != 3))
                forked.set(), thread.join()
            statuses.append(os.wait()[1])
        print(statuses)
    """
    assert python(code) == "[0, 0]"


def entries(folder):
    return sorted(folder.glob("*/*.entry"))


def test_entries_are_private_and_those_that_others_could_write_are_not_read(empty_cache):
    disk.write("key", {"a": 1}, b"code")
    (entry,) = entries(empty_cache)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (entry, entry.parent)] == [0o600, 0o700]
    assert disk.read("key") == ({"a": 1}, b"code")
    for path in entry, entry.parent:
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        assert disk.read("key") is None
        path.chmod(mode)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:40] + bytes([b[40] ^ 1]) + b[41:]]
)
def test_a_damaged_entry_is_a_miss(damage, empty_cache):
    disk.write("key", {}, os.urandom(100))
    (entry,) = entries(empty_cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk.read("key") is None


def test_an_entry_under_another_name_is_a_miss(empty_cache):
    disk.write("one", {}, b"1"), disk.write("two", {}, b"2")
    first, second = entries(empty_cache)
    first.replace(second)
    assert disk.read("one") is disk.read("two") is None


def test_the_disk_is_bounded_and_keeps_what_was_used_last(empty_cache, monkeypatch):
    monkeypatch.setenv("DTYPE_BRIDGE_CACHE_BYTES", "3500")
    for key in range(3):
        disk.write(key, {}, os.urandom(1000))
    for entry in entries(empty_cache):
        os.utime(entry, (0, 0))
    disk.read(0), disk.read(2), disk.write(3, {}, os.urandom(1000))
    assert [disk.read(key) is not None for key in range(4)] == [True, False, True, True]
    info = db.cache_info()
    assert (info.folder, info.entries, info.max_bytes) == (empty_cache, 3, 3500)
    (empty_cache / "notes.txt").write_text("mine")
    db.clear_cache()
    assert db.cache_info().nbytes == 0 and (empty_cache / "notes.txt").read_text() == "mine"


def test_writers_of_one_entry_never_show_a_reader_half_of_it(empty_cache):
    def work(n):
        disk.write("key", {"n": n}, bytes([n]) * 100_000)
        facts, blob = disk.read("key")
        return blob == bytes([facts["n"]]) * 100_000

    assert all(ThreadPoolExecutor(8).map(work, range(200)))
    assert len(list(empty_cache.glob("*/*"))) == 1


def layer(rows=100, **options):
    return db.graph(
        db.linear, meta("fp8_row", rows, 64), meta("fp8_row", 64, 64), None, "silu", **options
    )


@pytest.mark.driver
def test_an_unwritable_folder_is_a_miss(empty_cache):
    empty_cache.write_text("a file")
    assert layer().check("b200").status == "native" and db.cache_info().entries == 0


@pytest.mark.driver
def test_a_strict_graph_is_not_precompiled_for_a_card_that_would_widen_it():
    x = meta("nvfp4", 64, 64)
    with pytest.raises(db.UnsupportedGraphError, match="strict=True"):
        db.graph(db.linear, x, x, strict=True).precompile("h100")


@pytest.mark.slow
@pytest.mark.driver
@pytest.mark.parametrize(
    ("gpu", "most", "kernels"),
    [
        pytest.param("b200", 4096, 2, marks=pytest.mark.newest_torch),
        pytest.param("h100", 8, 3, marks=pytest.mark.newest_torch),
    ],
)
def test_check_and_a_second_process_use_the_precompiled_kernels(gpu, most, kernels, empty_cache):
    assert layer().precompile(gpu, max_rows=most) == kernels
    code = f"""
        import dtype_bridge as db
        from cases import meta
        for rows in (1, 3, 7, {most}):
            x, w = meta("fp8_row", rows, 64), meta("fp8_row", 64, 64)
            assert db.graph(db.linear, x, w, None, "silu").check("{gpu}").engine is not None
        print(db.cache_info().compiled, db.cache_info().loaded)
    """
    assert python(code, cwd=ROOT / "tests/support") == f"0 {kernels}"


@pytest.mark.slow
@pytest.mark.driver
def test_another_card_or_setting_is_another_kernel(empty_cache):
    graph = db.graph(db.linear, meta(BF16, 64, 64), meta(BF16, 64, 64), route="cudnn")

    def compiles(gpu):
        before = db.cache_info().compiled
        CACHE.forget()
        graph.check(gpu)
        return db.cache_info().compiled > before

    assert [compiles(gpu) for gpu in ("b200", "b200", "gb200")] == [True, False, True]
    torch.backends.cuda.matmul.allow_tf32 = True
    assert compiles("b200")


@pytest.mark.parametrize("scheme", ["fp8_group", "int4_group", "mxfp4"])
def test_the_cache_tells_apart_weights_that_differ_only_in_their_scales_strides(
    scheme, empty_cache
):
    x, w = torch.randn(2, 256), db.quantize(torch.randn(8, 256), scheme)
    by_columns = db.QuantizedTensor(w.data, w.scale.mT.contiguous().mT, scheme)
    assert by_columns.scale.stride() != w.scale.stride()
    for weight in w, by_columns:
        torch.testing.assert_close(db.linear(x, weight), x @ w.dequantize().mT)
