import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from tensorop import Unsupported
from tensorop.backends import open_backend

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
