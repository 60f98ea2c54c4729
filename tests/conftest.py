import gc
import os
import shlex
from collections import Counter
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from threadpoolctl import threadpool_limits

from tensorop import Unsupported
from tensorop.backends import open_backend
from tensorop.cli.main import main

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("TENSOROP_TEST_EXAMPLES", "25")),
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Compiling kernels takes most of the tests' time. So `make test` covers each formula and each
# layout, and `make nightly` adds their combinations: the tests and cases that are marked nightly.
NIGHTLY = bool(os.environ.get("TENSOROP_TEST_NIGHTLY") or os.environ.get("TENSOROP_TEST_ALL_TYPES"))


def nightly(*values):
    """A case of `parametrize` that only `make nightly` runs."""
    return pytest.param(*values, marks=pytest.mark.nightly)


def pytest_configure(config):
    config.addinivalue_line("markers", "nightly: runs only if TENSOROP_TEST_NIGHTLY is set")


def pytest_collection_modifyitems(config, items):
    if not NIGHTLY:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("nightly")])
        items[:] = [item for item in items if not item.get_closest_marker("nightly")]


def pytest_collection_finish():
    threadpool_limits(1)  # each core has a test process, which spinning BLAS threads would slow
    gc.freeze()  # compiling makes much garbage, and each collection would walk all that is loaded


def pytest_terminal_summary(terminalreporter):
    """Say once for each reason what was not tested, so that a skip is not taken for a pass."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.line(
            f"{count} not tested: {reason.removeprefix('Skipped: ')}", yellow=True
        )


@pytest.fixture(autouse=True)
def fresh_generator(request):
    """A test's random data must not depend on which tests its process ran before."""
    if hasattr(request.module, "RNG"):
        request.module.RNG = np.random.default_rng(1)


@cache
def why_missing(name):
    try:
        open_backend(name)
    except Unsupported as error:
        return f"the {name} backend is missing: {error}"
    return None


def available(name):
    """The backend's name. Without an OpenCL device its tests are skipped, but fail in CI."""
    if reason := why_missing(name):
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return name


@pytest.fixture(params=["reference", "numba", "opencl"])
def backend(request):
    return available(request.param)


@pytest.fixture(params=["numba", "opencl"])
def fast_backend(request):
    return available(request.param)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsysbinary):
    """Run a command line in this process, in an empty folder, and check its exit code."""
    monkeypatch.chdir(tmp_path)

    def call(line, *more, code=0):
        actual = main([*shlex.split(line), *map(str, more)])
        raw, err = capsysbinary.readouterr()
        result = SimpleNamespace(raw=raw, out=raw.decode(errors="replace"), err=err.decode())
        assert actual == code and "a bug in tensorop" not in result.err, (result.out, result.err)
        return result

    return call
