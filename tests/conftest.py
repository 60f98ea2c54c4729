import os
import shlex
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings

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


def available(name):
    """The backend's name. Without an OpenCL device its tests are skipped, but fail in CI."""
    try:
        open_backend(name)
    except Unsupported as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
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
