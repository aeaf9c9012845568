import pytest

from netdev import NetDevInfo, PortType, Protocol
from netdev.testing import Target, checks

KEYS = tuple(NetDevInfo(rank, PortType.P2P, Protocol.HCCS_PCIE, dev_id=rank) for rank in (0, 1))


@pytest.mark.parametrize("check", checks(Target("example", KEYS)), ids=str)
def test_conforms(check):
    check.run()
