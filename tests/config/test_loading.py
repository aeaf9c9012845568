import json
import logging
import subprocess
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import pytest

import netdev
from netdev import Config, InputError, JfcMode, NetDevInfo, NetDevManager, Timeouts, load_config
from netdev.config.loading import backend_options
from tests.support import ROOT, cli

CLEAN = """backends = ["mock"]
jfc_mode = "CCU_POLL"
[timeouts]
connect = 5
[[devices]]
rank = 1
protocol = "RDMA"
addr = "10.0.0.1"
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="netdev.toml"):
        (path := tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_a_file_sets_every_kind_of_value(write):
    config = load_config(write(CLEAN))
    assert (config.backends, config.jfc_mode, config.timeouts) == (("mock",), JfcMode.CCU_POLL, Timeouts(connect=5))
    assert [device.info for device in config.devices] == [NetDevInfo(1, "HOST_NET", "RDMA", 0, "10.0.0.1")]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("CCU_POLL", " ccu-poll ").replace("RDMA", "rdma"),
        CLEAN.replace("jfc_mode", "JFC-Mode").replace("[timeouts]", "[Timeouts]"),
        CLEAN.replace("= 5", '= "5"').replace("= 1", '= " 1"'),
        CLEAN.replace('["mock"]', '"mock"'),
    ],
)
def test_other_spellings_of_a_file_give_the_same_config(write, saved):
    assert load_config(write(saved, "typed.TOML")) == load_config(write(CLEAN))


def test_json_means_the_same_as_toml(write):
    data = {
        "backends": ["mock"],
        "nics": None,
        "jfc_mode": "CCU_POLL",
        "timeouts": {"connect": 5},
        "devices": [{"rank": 1, "protocol": "RDMA", "addr": "10.0.0.1"}],
    }
    assert load_config(write(json.dumps(data), "netdev.json")) == load_config(write(CLEAN))


def test_arguments_override_the_environment_which_overrides_the_file(write, monkeypatch):
    assert load_config() == Config()
    monkeypatch.setenv("NETDEV_CONFIG", str(write(CLEAN)))
    assert load_config().jfc_mode is JfcMode.CCU_POLL
    monkeypatch.setenv("NETDEV_JFC_MODE", "user_ctl")
    monkeypatch.setenv("NETDEV_BACKENDS", "socket, mock")
    monkeypatch.setenv("NETDEV_TIMEOUT_REQUEST", "2.5")
    config = load_config()
    assert (config.jfc_mode, config.backends) == (JfcMode.USER_CTL, ("socket", "mock"))
    assert config.timeouts == Timeouts(connect=5, request=2.5)
    assert NetDevManager(jfc_mode=JfcMode.NORMAL).config.jfc_mode is JfcMode.NORMAL


def test_a_backends_options_follow_the_same_order(write, monkeypatch):
    path = write('backends = ["Mock"]\n[options.MOCK]\nqueue_depth = 1')

    def depth(**arguments):
        return NetDevManager.from_config(path, **arguments).backend("mock").options.queue_depth

    assert depth() == 1
    monkeypatch.setenv("NETDEV_MOCK_QUEUE_DEPTH", "2")
    assert depth() == 2
    assert depth(options={"mock": {"queue_depth": 3}}) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend = []", "backend: unknown key; the nearest valid one is 'backends'"),
        ("[timeouts]\nconect = 1", "timeouts.conect: unknown key; the nearest valid one is 'connect'"),
        ("[timeouts]\nconnect = true", "timeouts.connect: expected a number, got True"),
        ("[timeouts]\nconnect = inf", "timeouts: the connect timeout must be above 0 and finite"),
        ("timeouts = 5", "timeouts: expected a table"),
        ("[[devices]]\nrank = 1.9", "devices[0].rank: expected a whole number, got 1.9"),
        ("[[devices]]\naddr = '::1'", "devices[0].rank: missing"),
        ("[[devices]]\nrank = 0\naddr = 'eth0'", "devices[0]: 'eth0' is not an IP address"),
        ("[[devices]]\nrank = 0\n[[devices]]\nrank = -1", "devices[1]: rank must be a whole number from 0"),
        ("jfc_mode = 2", "jfc_mode: 2 is not one of"),
        ("jfc_mode = 'fast'", "jfc_mode: 'fast' is not one of NORMAL, STARS_POLL, CCU_POLL, USER_CTL"),
        ("nics = 'a'\nNICS = 'b'", "NICS: given twice"),
        ("backends = ['sokcet']", "no backend 'sokcet' is installed; the nearest valid one is 'socket'"),
        ("[options.socket]\ntimeout = 1", "options.socket.timeout: unknown key; the nearest valid one is 'handshake"),
        ("[options.mock]\nmashine = 'a'", "options.mock.mashine: unknown key; the nearest valid one is 'machine'"),
        ("backends = [", "not valid TOML"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("nics = 'x'".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistake_names_the_file_and_the_key(write, text, message):
    path = write(text)
    with pytest.raises(InputError) as caught:
        NetDevManager.from_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_a_key_twice_in_json_is_refused(write):
    with pytest.raises(InputError, match="'nics' is given twice"):
        load_config(write('{"nics": "a", "nics": "b"}', "netdev.json"))


@pytest.mark.parametrize(
    ("name", "value"), [("NETDEV_TIMEOUT_CONNECT", "soon"), ("NETDEV_TIMEOUT_ACCEPT", "-1"), ("NETDEV_BACKENDS", "tcp")]
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name):
        NetDevManager()


def test_the_command_takes_a_configuration_before_or_after_its_name(tmp_path):
    for arguments in (("--config", tmp_path / "no.toml", "backends"), ("backends", "--config", tmp_path / "no.toml")):
        assert "no.toml: No such file" in cli(*arguments, status=2).stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*.toml")), ids=lambda path: path.name)
def test_each_example_loads_and_plans(path):
    assert NetDevManager.from_config(path).config.backends
    cli("plan", "--config", path)


def test_a_mistyped_variable_gets_a_warning(monkeypatch):
    monkeypatch.setenv("NETDEV_BACKEND", "mock")
    monkeypatch.setenv("NETDEV_SECRET", "not a setting, and no mistake")
    assert cli("backends").stderr == "netdev: warning: NETDEV_BACKEND is ignored; did you mean NETDEV_BACKENDS?\n"


def test_a_mistyped_variable_of_a_backend_gets_a_warning(monkeypatch):
    monkeypatch.setenv("NETDEV_SOCKET_STREAM", "4")
    assert "NETDEV_SOCKET_STREAM is ignored; did you mean NETDEV_SOCKET_STREAMS?" in cli("backends").stderr


def test_an_unknown_argument_is_named_as_an_unknown_key_is():
    with pytest.raises(InputError, match="backend: unknown key; the nearest valid one is 'backends'"):
        load_config(backend="mock")


def test_a_config_built_by_hand_is_read_as_a_file_would_be():
    config = load_config(Config(backends="mock", jfc_mode="ccu_poll", devices=[{"rank": 1, "addr": "10.0.0.1"}]))
    assert (config.backends, config.jfc_mode, config.devices[0].info.rank) == (("mock",), JfcMode.CCU_POLL, 1)
    with pytest.raises(InputError, match="nics: expected text"):
        load_config(Config(nics=["eth0"]))


def test_options_of_every_type_are_decoded(write, monkeypatch):
    class Colour(Enum):
        DARK_RED = 1

    @dataclass(frozen=True)
    class Limits:
        low: int = 0
        high: int = 9

    @dataclass(frozen=True)
    class Options:
        fast: bool = True
        colour: Colour | None = None
        log: Path | None = None
        ports: tuple[int, ...] = ()
        limits: Limits = Limits()

    path = write("[options.mine]\nfast = 'false'\ncolour = 'dark-red'\nlog = 'a.log'\nlimits = {low = '2'}")
    monkeypatch.setenv("NETDEV_MINE_PORTS", "1, 2")
    wanted = Options(False, Colour.DARK_RED, path.parent / "a.log", (1, 2), Limits(2, 9))
    assert backend_options(Options, "mine", load_config(path), {}) == wanted


def test_a_loaded_config_loads_as_itself(write):
    config = load_config(path := write(CLEAN))
    assert (load_config(config), load_config(config).source) == (config, path)


def test_the_file_that_was_read_is_logged(write, caplog):
    with caplog.at_level(logging.INFO, "netdev"):
        load_config()
        load_config(path := write(CLEAN))
    assert caplog.record_tuples == [("netdev.config.loading", logging.INFO, f"read the configuration from {path}")]


@pytest.mark.slow
def test_marshmallow_is_not_imported_when_nothing_is_configured():
    program = "import sys, netdev; netdev.load_config(netdev.NetDevManager().config); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "marshmallow" not in done.stdout.split()


def test_an_option_given_by_argument_counts_in_any_spelling():
    @dataclass(frozen=True)
    class Options:
        queue_depth: int = 1

    assert backend_options(Options, "mine", Config(), {"mine": {"Queue-Depth": 7}}) == Options(7)


@pytest.mark.parametrize("load", [load_config, netdev.load_hosts])
def test_a_path_with_a_null_byte_is_an_invalid_argument(load):
    with pytest.raises(netdev.InvalidArgument, match="path"):
        load("a\0.json")


def test_a_key_that_is_not_text_is_reported_as_unknown():
    host = netdev.Host(hostname="a")
    with pytest.raises(InputError, match=r"bandwidths\.1: unknown key"):
        netdev.Topology(host, load_config(bandwidths={1: 2}))
