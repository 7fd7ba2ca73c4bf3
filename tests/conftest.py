import pytest


@pytest.fixture(scope="session", autouse=True)
def _stop_rank_pools():
    yield
    from tests.ranks import stop_pools

    stop_pools()
