import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made


@pytest.fixture(scope="session", autouse=True)
def _stop_rank_pools():
    yield
    from tests.ranks import stop_pools

    stop_pools()
