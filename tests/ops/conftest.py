import pytest

import brograph as bg


@pytest.fixture
def eager():
    """For sweeps that would compile too many kernels. They test the compositions, which both modes share."""
    with bg.options(eager=True):
        yield
