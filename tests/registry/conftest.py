import pytest

from netdev import NetDevManager


@pytest.fixture
def manager():
    with NetDevManager(["mock"]) as manager:
        yield manager
