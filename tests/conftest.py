import os
import signal

import pytest
from hypothesis import HealthCheck, settings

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
