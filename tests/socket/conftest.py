import pytest

from netdev import NetDevInfo, NetDevManager


@pytest.fixture
def dev():
    with NetDevManager(["socket"], options={"socket": {"handshake_timeout": 0.5}}) as manager:
        yield manager.open(NetDevInfo(0, "HOST_NET", "TCP", 0, "127.0.0.1"))
