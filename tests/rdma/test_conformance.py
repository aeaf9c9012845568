"""The conformance suite, unchanged, between two processes on the two devices."""

import pytest

from netdev.testing import Target, checks
from tests.rdma.support import KEYS, TIMEOUT


@pytest.mark.parametrize("check", checks(Target("verbs", KEYS, timeout=3 * TIMEOUT)), ids=str)
def test_verbs_conforms(check):
    check.run()
