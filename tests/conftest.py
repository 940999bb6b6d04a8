import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the suite away from the user's kernel cache."""
    os.environ["BROGRAPH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
