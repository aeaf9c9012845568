import os

import pytest

from netdev.discovery.environment import steers


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in list(os.environ):
        if steers(name) or name.startswith(("LOCAL_", "RANK", "MASTER_", "SLURM_", "OMPI_", "MPI_", "PMI_")):
            monkeypatch.delenv(name)
