"""The rules of choosing, one variant at a time."""

import json
from ipaddress import ip_address

import pytest

import netdev
from netdev import Fabric, InvalidArgument, NetDevInfo, PlanError
from tests.planning.machines import NIC, Machine, gids, hosts, infiniband, readdress, roce, routed
from tests.support import cli, cli_json


def nics(*machines, **options):
    return [choice.nic for choice in netdev.plan(hosts(*machines), **options).ranks]


def rejected(plan, at=0):
    return {item.nic: item.why for item in plan.hosts[at].rejected}


def test_the_fabric_is_the_widest_that_every_host_has():
    both, only_roce = roce(1), roce(2)
    for _ in range(8):
        both.port(both.switch())
    assert netdev.plan(both.host).fabric is Fabric.INFINIBAND
    plan = netdev.plan(hosts(both, only_roce))
    assert plan.fabric is Fabric.ROCE
    assert "node-2 can use no InfiniBand" in plan.warnings[0]


def test_the_speed_class_goes_by_its_total_and_the_rest_are_fallbacks():
    machine = Machine()
    switch = machine.switch()
    machine.gpu(switch)
    for speed in (200000, 100000, 100000, 100000):
        machine.port(switch, speed_mbps=speed)
    (choice,) = netdev.plan(machine.host).ranks
    assert [device.nic for device in choice.devices] == ["mlx5_1", "mlx5_2", "mlx5_3"]
    assert (choice.bandwidth, [device.nic for device in choice.fallbacks]) == (37.5, ["mlx5_0"])


def test_unknown_speeds_still_spread_the_ranks_and_claim_no_bandwidth():
    machine = infiniband()
    for port in machine.data["rdma_ports"]:
        port["speed_mbps"] = None
    assert [(choice.nic, choice.bandwidth) for choice in netdev.plan(machine.host).ranks] == [
        ("mlx5_0", None),
        ("mlx5_1", None),
    ]


def test_a_further_nic_is_given_only_where_the_gpus_link_has_room():
    def devices(speed):
        machine = Machine()
        switch = machine.switch()
        machine.gpu(switch), machine.gpu(switch)
        for _ in range(4):
            machine.port(switch, speed_mbps=speed)
        return [len(choice.devices) for choice in netdev.plan(machine.host).ranks]

    assert (devices(100000), devices(400000)) == ([2, 2], [1, 1])


def test_ranks_without_gpus_spread_over_the_cards_and_run_beside_them():
    machine = Machine(cpus=[{"numa": 0, "cpus": "0-7"}, {"numa": 1, "cpus": "8-15"}])
    machine.port(machine.switch(0)), machine.port(machine.switch(1))
    ranks = netdev.plan(machine.host, ranks=4).ranks
    assert [(choice.nic, choice.cpus, choice.gpu) for choice in ranks] == [
        *[("mlx5_0", "0-7", None)] * 2,
        *[("mlx5_1", "8-15", None)] * 2,
    ]


def test_more_ranks_than_gpus_take_the_gpus_in_turn():
    assert nics(infiniband(), ranks=5) == ["mlx5_0", "mlx5_1", "mlx5_0", "mlx5_1", "mlx5_0"]


def test_processes_that_each_see_one_gpu_do_not_pick_the_same_nic():
    def seeing(visible):
        machine = Machine()
        switch = machine.switch()
        for index in range(2):
            machine.gpu(switch, hidden=index != visible, visible_index=0 if index == visible else None)
            machine.port(switch)
        return netdev.select(rank=visible, gpu=0, host=machine.host)

    assert [(c.nic, c.gpu, c.dev_id, c.rank) for c in map(seeing, (0, 1))] == [("mlx5_0", 0, 0, 0), ("mlx5_1", 0, 1, 1)]


def test_the_order_of_a_hosts_lists_changes_nothing():
    machine = roce(gpus=4)
    before = netdev.plan(machine.host).to_dict()["ranks"]
    for part in ("pci", "gpus", "interfaces", "rdma_ports"):
        machine.data[part].reverse()
    assert netdev.plan(machine.host).to_dict()["ranks"] == before


def flat(number, *addresses):
    machine = Machine(number)
    switch = machine.switch()
    for address in addresses:
        machine.gpu(switch)
        machine.roce(switch, address) if "/" in address else machine.port(switch, fabric=address)
    return machine


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("fd00:1::1/64", "fd00:2::1/64"), ("fd00:2::2/64", "fd00:1::2/64")),
        (("left", "right"), ("right", "left")),
    ],
)
def test_equal_local_ranks_meet_on_a_rail_whether_planned_together_or_apart(first, second):
    machines = flat(1, *first), flat(2, *second)
    assert nics(*machines) == nics(machines[0]) + nics(machines[1]) == ["mlx5_0", "mlx5_1", "mlx5_1", "mlx5_0"]


def test_rails_follow_the_routes_where_every_nic_has_its_own_subnet():
    one, two = flat(1, "10.1.1.2/24", "10.1.2.2/24"), flat(2, "10.1.3.2/24", "10.1.4.2/24")
    for machine, pairs in ((one, ((0, 4), (1, 3))), (two, ((0, 2), (1, 1)))):
        for at, far in pairs:
            machine.route(f"10.1.{far}.0/24", f"rdma{at}", via="10.1.0.1")
    assert nics(one, two) == ["mlx5_0", "mlx5_1", "mlx5_1", "mlx5_0"]


def test_a_host_that_is_free_to_choose_follows_one_that_is_not():
    bound = roce(2)
    readdress(bound, 0, "10.2.0.3/16"), readdress(bound, 1, "10.1.0.3/16")
    assert nics(flat(1, "10.1.0.2/16", "10.2.0.2/16"), bound) == ["mlx5_1", "mlx5_0", "mlx5_0", "mlx5_1"]


@pytest.mark.parametrize("to", ["0.0.0.0/0", "10.{rail}.0.0/16"])
def test_source_routed_rails_reach_each_other(to):
    plan = netdev.plan(hosts(routed(1, to=to), routed(2, to=to), routed(3, to=to)))
    assert ([choice.nic for choice in plan.ranks], plan.warnings) == (["mlx5_0", "mlx5_1"] * 3, ())
    assert plan.hosts[0].isolated_rails == (to != "0.0.0.0/0")


def test_a_route_through_another_interface_does_not_join_rails():
    machines = [roce(number, address="10.{rail}.{number}.2/24") for number in (1, 2)]
    plan = netdev.plan(hosts(*machines))
    assert (plan.fabric, {choice.nic for choice in plan.ranks}) == (Fabric.TCP, {"eth0"})
    assert "RoCE does not join node-2" in plan.warnings[0]


def test_a_route_that_drops_packets_cuts_a_rail():
    one, two = routed(1, to="10.{rail}.0.0/16"), routed(2, to="10.{rail}.0.0/16")
    two.route("10.2.1.0/24", None, table=102)
    assert set(nics(one, two)) == {"mlx5_0"}


@pytest.mark.parametrize("state", ["DOWN", "ACTIVE_DEFER"])
def test_no_host_uses_a_rail_that_one_of_them_lacks(state):
    machines = [roce(number) for number in (1, 2, 3)]
    machines[2].find("mlx5_1")["state"] = state
    plan = netdev.plan(hosts(*machines))
    assert {choice.nic for choice in plan.ranks} == {"mlx5_0"}
    assert "node-3" in plan.warnings[0]
    assert "node-3" in rejected(plan)["mlx5_1"]


def test_hosts_cabled_in_pairs_keep_their_links():
    links = {1: (12, 13), 2: (12, 23), 3: (13, 23)}
    ring = [flat(number, *(f"10.{link}.0.{number}/24" for link in pair)) for number, pair in links.items()]
    assert nics(*ring) == ["mlx5_0", "mlx5_1"] * 3


@pytest.mark.parametrize(
    ("one", "two", "joined"),
    [
        ({"fabric": "a"}, {"fabric": "b"}, False),
        ({"fabric": "a"}, {}, True),
        ({"sm_lid": 1}, {"sm_lid": 7}, False),
        ({"sm_lid": 1}, {"sm_lid": 1}, True),
        ({"pkeys": [0x8001, 0x7FFF]}, {"pkeys": [0x8002, 0x7FFF]}, False),
        ({"pkeys": [0x8001]}, {"pkeys": [0x0001]}, True),
        ({"pkeys": [0x0001]}, {"pkeys": [0x0001]}, False),
        ({"gids": [{"index": 0, "gid": "fec0:0:0:1::1"}]}, {}, False),
    ],
)
def test_what_tells_infiniband_fabrics_apart(one, two, joined):
    machines = infiniband(1, 1), infiniband(2, 1)
    machines[0].find("mlx5_0").update(one), machines[1].find("mlx5_0").update(two)
    assert netdev.plan(hosts(*machines)).fabric is (Fabric.INFINIBAND if joined else Fabric.TCP)


@pytest.mark.parametrize(("peer", "index"), [(None, 5), ("fd00:1::9", 3), ("10.1.0.9", 5), ("10.7.0.9", 7)])
def test_the_gid_is_routable_then_v2_then_of_the_peers_family_and_network(peer, index):
    machine = Machine()
    machine.roce(machine.switch(), "fd00:1::1/64", "10.1.0.1/24", "10.7.0.1/24")
    assert netdev.select(peer=peer, host=machine.host).gid_index == index


def test_hosts_agree_on_the_vlan_and_the_roce_version_that_they_share():
    one, two = roce(1, 1), roce(2, 1)
    for machine in (one, two):
        address = f"10.50.0.{machine.number}/24"
        machine.interface("rdma0.50", address, kind="vlan", parent="rdma0")
        machine.find("mlx5_0")["gids"] += gids("rdma0.50", address, first=4)
    del two.find("mlx5_0")["gids"][2:4], two.find("mlx5_0")["gids"][-1]
    assert [(c.gid_index, c.gid_type, c.interface) for c in netdev.plan(hosts(one, two)).ranks] == [
        (4, "RoCE v1", "rdma0.50")
    ] * 2


def test_a_port_with_only_link_local_gids_serves_only_when_all_are_so():
    machine = roce()
    readdress(machine, 1)
    assert nics(machine) == ["mlx5_0", "mlx5_0"]
    readdress(machine, 0)
    assert [(choice.nic, choice.gid_index) for choice in netdev.plan(machine.host).ranks] == [
        ("mlx5_0", 1),
        ("mlx5_1", 1),
    ]


def test_a_peer_on_a_rail_binds_the_choice_and_a_management_address_does_not():
    assert nics(roce(), peer="10.2.0.9") == ["mlx5_1", "mlx5_1"]
    assert "only mlx5_1:1 is used, and not mlx5_0:1" in netdev.plan(roce().host, peer="10.2.0.9").warnings[0]
    assert nics(roce(), peer="10.0.0.9") == nics(roce(), peer="192.0.2.9") == ["mlx5_0", "mlx5_1"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"state": "INIT"}, "INIT"),
        ({"accessible": False, "why_inaccessible": "no uverbs0"}, "no uverbs0"),
        ({"link_layer": "Unknown"}, "link layer"),
        ({"gids": []}, "no GID"),
        ({"gids": gids("net9", "10.1.0.2")}, "net9"),
        ({"gids": gids("rdma0", "10.1.0.99")}, "rdma0 holds"),
    ],
)
def test_an_unusable_port_is_rejected_with_its_reason(change, why):
    machine = roce()
    machine.find("mlx5_0").update(change)
    plan = netdev.plan(machine.host)
    assert {choice.nic for choice in plan.ranks} == {"mlx5_1"}
    assert why in rejected(plan)["mlx5_0"]


def test_a_fall_back_to_tcp_is_loud_and_an_error_when_rdma_is_required(tmp_path):
    machine = infiniband()
    for port in machine.data["rdma_ports"]:
        port["state"] = "DOWN"
    path = machine.save(tmp_path)
    assert "falling back to TCP" in cli("plan", "--from", path, "--json").stderr
    assert "mlx5_0:1 is DOWN" in cli("plan", "--from", path, "--require", "RDMA", status=1).stderr


def test_over_tcp_a_bond_counts_its_members_and_its_vlans_count_once():
    machine = Machine()
    machine.interface("bond0", "10.5.0.1/24", kind="bond")
    machine.interface("bond0.7", "10.7.0.1/24", kind="vlan", parent="bond0")
    for name in ("ens1", "ens2"):
        machine.interface(name, master="bond0", speed_mbps=25000, pci=machine.slot(NIC, None))
    plan = netdev.plan(machine.host)
    assert [(choice.nic, choice.bandwidth, choice.extra) for choice in plan.ranks] == [("bond0", 6.25, ())]
    assert rejected(plan)["ens1"] == "is a member of bond0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mlx5_1", {"mlx5_1", "mlx5_10"}),
        ("=mlx5_1", {"mlx5_1"}),
        (" = mlx5_0:1 , mlx5_10 ", {"mlx5_0", "mlx5_10"}),
        ("^=mlx5_1", {"mlx5_0", "mlx5_10"}),
        ("^mlx5_1", {"mlx5_0"}),
        ("rdma2", {"mlx5_10"}),
        ("10.2.0.0/16", {"mlx5_1"}),
        ("10.2.0.2", {"mlx5_1"}),
        ("^10.2.0.0/15", {"mlx5_0"}),
        ("=eth0", {"eth0"}),
        ("lo", {"lo"}),
    ],
)
def test_filters(text, expected):
    machine = roce(gpus=3)
    machine.find("mlx5_2")["device"] = "mlx5_10"
    assert set(nics(machine, nics=text)) == expected


@pytest.mark.parametrize(
    ("text", "error", "says"),
    [
        ("=mlx5_9", PlanError, "mlx5_0:1"),
        ("mlx5_0:2", PlanError, "matches no NIC"),
        ("192.168.0.0/16", PlanError, "matches no NIC"),
        ("=mlx5_1", PlanError, "mlx5_1:1 is DOWN"),
        ("mlx5_*", InvalidArgument, "wildcard"),
        ("=^mlx5_0", InvalidArgument, "very start"),
        ("10.0.0.0/33", InvalidArgument, "prefix length"),
        ("^", InvalidArgument, "names nothing"),
    ],
)
def test_bad_filters(text, error, says):
    machine = roce()
    machine.find("mlx5_1")["state"] = "DOWN"
    with pytest.raises(error, match=says):
        nics(machine, nics=text)


def test_a_filter_entry_that_matches_nothing_is_a_warning_and_the_control_address_stays():
    plan = netdev.plan(roce().host, nics="=mlx5_0,mlx9_0")
    assert ("mlx9_0" in plan.warnings[0], plan.hosts[0].control.interface) == (True, "eth0")


def test_the_argument_beats_the_configurations_filter():
    config = netdev.Config(nics="=mlx5_1")
    assert (set(nics(roce(), config=config)), set(nics(roce(), config=config, nics="=mlx5_0"))) == (
        {"mlx5_1"},
        {"mlx5_0"},
    )


def pinning(folder, *devices):
    path = folder / "pins.json"
    path.write_text(json.dumps({"devices": devices}))
    return path


def test_a_pinned_rank_gets_its_device_and_the_others_make_way(tmp_path):
    config = pinning(tmp_path, {"rank": 0, "protocol": "rdma", "addr": "10.2.0.2"})
    ranks = netdev.plan(flat(1, "10.1.0.2/16", "10.2.0.2/16").host, config=config).ranks
    assert ([choice.nic for choice in ranks], ranks[0].why) == (["mlx5_1", "mlx5_0"], "pinned by the configuration")


def test_a_pin_goes_by_the_rank_in_the_job(tmp_path):
    config = pinning(
        tmp_path,
        {"rank": 9, "addr": "127.0.0.1"},
        {"rank": 8, "addr": "192.0.2.8"},
        {"rank": 3, "protocol": "HCCS_PCIE", "port_type": "P2P"},
    )
    host = roce().host
    assert netdev.select(9, host=host, config=config).info == NetDevInfo(9, "HOST_NET", "TCP", 1, "127.0.0.1")
    assert netdev.select(3, host=host, config=config).info == NetDevInfo(3, "P2P", "HCCS_PCIE", 1)
    with pytest.raises(PlanError, match=r"pins rank 8 to TCP 192\.0\.2\.8, and node-1 has no such device"):
        netdev.select(8, host=host, config=config)


def test_keys_carry_a_scope_only_where_the_address_needs_one():
    machine = infiniband()
    assert str(netdev.select(host=machine.host).info.addr) == "fe80::1:1"
    machine.find("mlx5_1")["gids"] = machine.find("mlx5_0")["gids"]
    assert str(netdev.select(gpu=1, host=machine.host).info.addr) == "fe80::1:1%mlx5_1"
    machine = Machine()
    machine.find("eth0")["addresses"] = ["fe80::5/64"]
    choice = netdev.select(host=machine.host)
    assert (str(choice.info.addr), choice.addr) == ("fe80::5%eth0", ip_address("fe80::5"))


def test_ub_ports_are_listed_and_planned(tmp_path):
    machine = Machine(
        ub_ports=[{"device": "udma0", "eid": "1" * 32}, {"device": "udma1", "eid": "2" * 32, "up": False}]
    )
    assert netdev.select(host=machine.host).info == NetDevInfo(0, "HOST_NET", "UB", 0, "1" * 32)
    listed = cli_json("show", "--from", machine.save(tmp_path))["hosts"][0]["nics"]
    assert [(nic["nic"], nic["usable"]) for nic in listed if nic["kind"] == "UB"] == [("udma0", True), ("udma1", False)]


def test_select_takes_what_is_not_given_from_the_rank_or_the_gpu(tmp_path):
    machine = infiniband()
    path, second = machine.save(tmp_path), machine.data["gpus"][1]["pci"]
    for arguments in ({"rank": 7}, {"rank": 7, "gpu": 1}, {"rank": 7, "gpu": "0000" + second.upper()}):
        assert netdev.select(host=path, **arguments).info == NetDevInfo(7, "HOST_NET", "RDMA", 1, "fe80::1:2")
    assert netdev.select(0, 1, host=path).fallbacks[0].info == NetDevInfo(0, "HOST_NET", "RDMA", 1, "fe80::1:1")
    with pytest.raises(PlanError, match="no GPU 2"):
        netdev.select(gpu=2, host=path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"rank": -1},
        {"rank": True},
        {"gpu": 0.5},
        {"peer": "node-2"},
        {"peer": "0.0.0.0"},
        {"ranks": 0},
        {"require": "tcp"},
        {"host": 7},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(InvalidArgument):
        netdev.select(**{"host": roce().host} | arguments)


def test_the_live_choice_opens():
    choice = netdev.select(rank=0, peer="127.0.0.1", nics="=lo")
    with netdev.NetDevManager() as manager, manager.open(choice.info) as device:
        assert device.inner.info.addr == ip_address("127.0.0.1")


def test_show_lists_every_nic_with_a_reason_even_where_no_plan_can_be_made(tmp_path):
    machine = roce()
    machine.find("mlx5_1")["state"] = "DOWN"
    machine.interface("[red]x\x1b", up=False)
    path = machine.save(tmp_path)
    for options in ([], ["--nics", "=none"]):
        listed = cli_json("show", "--from", path, *options)["hosts"][0]["nics"]
        assert len(listed) == 7
        assert [nic["nic"] for nic in listed if not nic["usable"]] == ["mlx5_1", "[red]x\x1b"]
        assert all(nic["why"] for nic in listed)
    text = cli("show", "--from", path).stdout
    assert "[red]x\\x1b" in text
    assert max(map(len, text.splitlines())) <= 80


def test_a_gpu_is_found_by_any_spelling_of_its_address_and_a_malformed_one_is_bad_input():
    machine = infiniband()
    bus = machine.data["gpus"][1]["pci"].split(":")[1]
    for typed in (f"{bus}:00.0", f"00000000:{bus.upper()}:00.0", f" 0:{bus}:0.0 "):
        assert netdev.select(gpu=typed, host=machine.host).gpu == 1
    with pytest.raises(InvalidArgument, match="not a PCI address"):
        netdev.select(gpu="cuda:1", host=machine.host)


def test_topo_marks_the_nic_of_a_host_whose_gpus_are_all_hidden(tmp_path):
    machine = infiniband()
    for gpu in machine.data["gpus"]:
        gpu.update(index=gpu["index"] + 4, hidden=True)
    assert "mlx5_0" in cli_json("topo", "--from", machine.save(tmp_path))["chosen"]
