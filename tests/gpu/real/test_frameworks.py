"""What only a real GPU can test: torch's own tensors. Other runs leave this folder out."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from netdev.testing.one_sided import BOTH
from tests.collectives.support import on_every_rank
from tests.job.support import free_port
from tests.support import connected


class ByDlpack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


class ByArrayInterface:
    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, ByDlpack, ByArrayInterface])
def test_a_collective_knows_the_type_of_each_kind_of_tensor(wrap):
    def body(comm):
        comm.allreduce(wrap(tensor := torch.full((3,), 1.5, device="cuda")))
        return tensor.tolist()

    assert on_every_rank(2, body) == [[3.0] * 3] * 2


def test_a_tensor_cannot_be_freed_until_its_region_and_requests_have_ended(dev):
    (near, far), tensor = connected(dev), torch.zeros(4, dtype=torch.uint8, device="cuda")
    with dev.register(tensor, BOTH) as region:
        near.write(b"data", region.descriptor).wait()
        receive = far.recv(region[:2])
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    near.send(b"DA")
    assert (receive.wait(), bytes(tensor.tolist())) == (2, b"DAta")
    tensor.untyped_storage().resize_(0)


def test_a_peers_access_does_not_spoil_a_graph_that_is_being_captured(dev):
    (near, _), tensor = connected(dev), torch.zeros(4, dtype=torch.uint8, device="cuda")
    descriptor, graph, count = dev.register(tensor, BOTH).descriptor, torch.cuda.CUDAGraph(), tensor + 1
    with torch.cuda.graph(graph):
        count += 1
        near.write_batch(b"data", descriptor, [(0, 2, 2), (2, 0, 2)]).wait()
    graph.replay()
    assert (bytes(tensor.tolist()), count.tolist()) == (b"tada", [2] * 4)


@pytest.mark.parametrize("step", ["collectives", "asynchronous", "views", "training"])
def test_the_torch_backend_takes_gpu_tensors(step):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"]
    script = [Path(__file__).with_name("torch_ranks.py"), "cuda", step]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(done.stdout.splitlines()) == ["rank 0 is done", "rank 1 is done"]
