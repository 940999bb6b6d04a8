import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import brograph as bg

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell's background jobs start with SIGINT ignored, and tests that send it here or to a child would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the suite away from the user's kernel cache."""
    os.environ["BROGRAPH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_numbers_in_any_order(request):
    """Seeds a module's `RANDOM` afresh, so that what a test draws does not depend on the tests before it."""
    if hasattr(request.module, "RANDOM"):
        request.module.RANDOM.bit_generator.state = np.random.PCG64(1).state


@pytest.fixture
def deployed(tmp_path):
    """An ONNX model's program, saved and loaded. Its calls must compile nothing."""

    from onnx_models import parse

    from brograph.onnx import load

    def build(text, **constants):
        load(parse(text, **constants)).compile().save(tmp_path / "model.bgx")
        program = bg.load(tmp_path / "model.bgx", compile=False)
        counts.append((bg.stats().kernels_compiled, bg.stats().eager_ops))
        return program

    counts = []
    yield build
    assert counts[-1] == (bg.stats().kernels_compiled, bg.stats().eager_ops)
