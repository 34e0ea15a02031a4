"""What gets compiled, and what is kept on disk."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import phisdk
from phisdk import ops
from phisdk.codegen.cache import DiskCache
from phisdk.plugin import CSyntax, CTarget, TensorMeta, lower
from support.plain_c import Memory, plain_c

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler named cc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PHISDK_CACHE_DIR", str(tmp_path))
    return tmp_path / "binaries"


@pytest.fixture
def start(register):
    """Starts a backend afresh, as a new process would, and returns the sources that it compiles."""

    def started(**options):
        sources = []

        def compile_(device, source):
            sources.append(source)
            return Memory.compile(device, source)

        phisdk.unregister_backend("cached")
        register(plain_c("cached", compile=compile_, **options))
        return sources

    return started


def doubled(shape=(3,), factor=2.0):
    x = phisdk.tensor(np.ones(shape, np.float32), "cached")
    np.testing.assert_array_equal(ops.mul(x, factor).numpy(), np.full(shape, factor))


@needs_cc
def test_shapes_and_numbers_share_a_kernel(start):
    sources = start()
    for rows in (1, 2, 7):
        doubled((rows, 5), 12345.0 + rows)
    assert len(sources) == 1
    assert "1234" not in sources[0]


@needs_cc
def test_a_binary_is_reused_until_the_toolchain_changes(start):
    for toolchain, compilations in [("1", 1), ("1", 0), ("2", 1)]:
        sources = start(target=CTarget(toolchain))
        doubled()
        assert len(sources) == compilations


@needs_cc
@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_corrupt_binary_is_rebuilt(start, folder, damage):
    start()
    doubled()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for compilations in (1, 0):
        sources = start()
        doubled()
        assert len(sources) == compilations


@needs_cc
def test_a_binary_that_the_driver_refuses_is_rebuilt(start):
    start()
    doubled()

    def load(device, binary):
        if not sources:
            raise OSError("built by an older driver")
        return Memory.load(device, binary)

    sources = start(load=load)
    doubled()
    assert len(sources) == 1


@needs_cc
def test_a_formula_with_too_many_arguments_runs_in_steps(start):
    start(target=CTarget(argument_bytes=200))
    terms = [phisdk.tensor([float(i)], "cached") for i in range(20)]
    with phisdk.config(fallback="error"):
        assert ops.fused(lambda *xs: sum(xs[1:], xs[0]), *terms).item() == 190


@needs_cc
def test_missing_functions_and_doubles_never_reach_the_compiler(start):
    sources = start(dtypes=("int64", "float32"), syntax=CSyntax(missing=frozenset({"sinh"})))
    with phisdk.config(fallback="error"):
        result = ops.sinh(ops.arange(0.0, 1.0, 0.25, place="cached")).numpy()
    np.testing.assert_allclose(result, np.sinh([0, 0.25, 0.5, 0.75]), rtol=1e-6)
    assert not any("sinh" in source or "double" in source for source in sources)


def test_a_written_kernel_outranks_the_generated_one(register):
    backend = register(plain_c("cached"))
    backend.kernel(ops.matmul, name="written")(lambda ctx, out, a, b: None)
    x = phisdk.tensor(np.ones((4, 4), np.float32), "cached")
    assert phisdk.explain(ops.matmul, x, x).choice.kernel.name == "written"
    assert phisdk.explain(ops.matmul, x, x, x[0]).choice.kernel.name == "generated"


def test_offsets_past_32_bits_are_wide():
    x = phisdk.tensor(np.ones((2, 2), np.float32))
    ctx = phisdk.explain(ops.neg, x).context
    far = TensorMeta(x.place, x.dtype, (2, 2), (2**31, 1))
    assert not lower(ctx).loops.wide
    assert lower(ctx.replace(inputs=(far,))).loops.wide


def test_the_least_recently_used_entries_go(folder):
    cache = DiskCache(limit=2500)
    for key in "ab":
        cache.put(key, bytes(1000))
    for entry in folder.iterdir():
        os.utime(entry, (1, 1))
    cache.get("a")
    cache.put("c", bytes(1000))
    assert [cache.get(key) is not None for key in "abc"] == [True, False, True]


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_a_folder_that_others_can_write_is_not_used(folder):
    cache = DiskCache()
    cache.put("key", b"code")
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]
    folder.chmod(0o777)
    assert cache.get("key") is None


def test_an_unusable_folder_is_a_miss(folder):
    folder.write_text("a file")
    DiskCache().put("key", b"code")
    assert DiskCache().get("key") is None


def test_readers_never_see_half_a_write(folder):
    payloads = [bytes([i]) * 200_000 for i in range(4)]

    def work(payload):
        DiskCache().put("key", payload)
        return DiskCache().get("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, payloads * 10)) <= set(payloads)
    assert len(list(folder.iterdir())) == 1
