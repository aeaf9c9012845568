"""The assignment against brute force, over the links of real topologies."""

import random
from collections import Counter
from itertools import product

import pytest

import netdev
from netdev.planning import solver
from netdev.planning.solver import Link
from netdev.topology import Topology
from tests.planning.machines import NIC, Machine
from tests.support import public_files


def random_machine(seed):
    dice, machine = random.Random(seed), Machine()
    machine.data["cpus"] = [{"numa": numa, "arch": "x86_64", "vendor": "AuthenticAMD"} for numa in range(3)]
    switches = [None]
    for _ in range(dice.randint(1, 4)):
        switches.append(machine.switch(dice.randrange(3), dice.choice(switches), width=dice.choice([4, 8, 16])))
    for _ in range(dice.randint(1, 5)):
        c2c = [{"kind": "c2c", "to": "cpu", "count": 10, "speed_mbps": 360000}] if seed % 4 == 0 else []
        machine.gpu(dice.choice(switches), links=c2c)
    speed = dice.choice([100000, 400000])
    for _ in range(dice.randint(1, 3)):
        card = machine.slot(NIC, dice.choice(switches), width=dice.choice([4, 16]))
        machine.port(None, pci=card, speed_mbps=speed)
        if dice.random() < 0.3 and len(machine.data["rdma_ports"]) < 4:
            second = machine.function(NIC, machine.find(card)["parent"], address=card[:-1] + "1")
            machine.port(None, pci=second, speed_mbps=speed)
    return machine.host


def worst_rate(paths):
    loads = Counter(link for path in paths for link in path.links)
    return round(min(link.bandwidth / users for link, users in loads.items()), 6)


def farness(paths):
    return [sum(path.type.name in names for path in paths) for names in (["SYS"], ["SYS", "PHB", "P2C"])]


@pytest.mark.parametrize("seed", range(120))
def test_no_assignment_is_better_for_the_worst_off_rank_or_as_good_and_nearer(seed):
    host = random_machine(seed)
    topology = Topology(host)
    ours = [topology.path(choice.dev_id, choice.nic) for choice in netdev.plan(host).ranks]
    rows = [[topology.path(gpu.index, port.device) for port in host.rdma_ports] for gpu in host.gpus]
    best = min((-worst_rate(paths), farness(paths)) for paths in product(*rows))
    assert (-worst_rate(ours), farness(ours)) == best


@pytest.mark.parametrize("path", public_files("topologies/*.xml"))
def test_real_machines_are_planned_no_worse_than_by_nccl_and_raise_no_alarm(path):
    host = netdev.load_host(path)
    plan, topology = netdev.plan(host), Topology(host)
    ours = [topology.path(choice.dev_id, choice.label) for choice in plan.ranks]
    theirs = [topology.path(gpu, topology.local_nets(gpu)[0]) for gpu in topology.gpus]
    usable = {topology.net(device.label) for device in (*plan.ranks[0].devices, *plan.ranks[0].fallbacks)}
    if usable.issuperset(path.links[-1].target for path in theirs):
        assert worst_rate(ours) >= worst_rate(theirs)
    assert {choice.addr for choice in plan.ranks} == {None}
    report = netdev.doctor(host)
    assert ([item for item in report.findings if item.severity != "info"], report.skipped) == ([], ())


def test_an_early_rank_makes_room_for_a_later_one():
    near, far, narrow = Link("near", 10), Link("far", 10), Link("narrow", 1)
    first, second = Link("first", 10), Link("second", 10)
    ways = [[(first, near), (first, Link("socket", 10, 5), far)], [(second, near), (second, narrow, far)]]
    assert solver.assign(ways) == [1, 0]


def test_a_rank_held_back_elsewhere_leaves_the_rest_of_a_link_to_the_others():
    shared = Link("shared", 12)
    assert solver.fair_rates([(Link("slow", 2), shared), (shared,), (shared,)]) == [2, 5, 5]
