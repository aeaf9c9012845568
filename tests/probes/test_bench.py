import pytest

from netdev.gpu import simulated
from netdev_mock.channel import MockChannel
from tests.support import cli, cli_json

QUICK = ("bench", "--seconds", "0.005")


@pytest.mark.parametrize("op", ["send", "write", "read"])
@pytest.mark.parametrize("backend", ["socket", "mock"])
def test_bench_measures_each_size(monkeypatch, backend, op):
    monkeypatch.setenv("NETDEV_BACKENDS", backend)
    report = cli_json(*QUICK, "--op", op, "--sizes", "0, 64b,1MiB", "--jfc-mode", "stars_poll")
    assert (report["backend"], report["op"], report["jfc_mode"]) == (backend, op, "STARS_POLL")
    assert [row["size_bytes"] for row in report["rows"]] == [0, 64, 1 << 20]
    assert all(row["latency_us"] > 0 for row in report["rows"])
    assert [row["bandwidth_gb_s"] > 0 for row in report["rows"]] == [False, True, True]


@pytest.mark.parametrize("op", ["write", "read"])
def test_bench_moves_pages_as_one_batch(monkeypatch, op):
    post_batch, batches = MockChannel.post_batch, set()

    def record(channel, work, writes, descriptor, blocks):
        batches.add((writes, *sorted(blocks)))
        post_batch(channel, work, writes, descriptor, blocks)

    monkeypatch.setenv("NETDEV_BACKENDS", "mock")
    monkeypatch.setattr(MockChannel, "post_batch", record)
    assert f"{op} of 1 KiB pages" in cli(*QUICK, "--op", op, "--sizes", "2500", "--page-size", "1K").stdout
    assert batches == {(op == "write", (0, 0, 1024), (1024, 1024, 1024), (2048, 2048, 452))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        (("--protocol", "shm"), "write: shm on"),
        (("--rails", "2"), "from 127.0.0.1,127.0.0.2 to 127.0.0.1,127.0.0.2: socket on"),
        (("--addr", "127.0.0.3, 127.0.0.4", "--page-size", "4K"), "pages from 127.0.0.3,127.0.0.4 to"),
    ],
)
def test_bench_runs_over_shm_and_rails(arguments, title):
    assert title in " ".join(cli(*QUICK, "--op", "write", "--sizes", "1M", *arguments).stdout.split())


@pytest.mark.slow
@pytest.mark.parametrize("op", ["send", "write", "read"])
def test_bench_moves_gpu_memory(monkeypatch, op):
    asked = []
    monkeypatch.setattr(
        "netdev.probes.bench.gpu_numbered", lambda number: asked.append(number) or simulated.gpu(number)
    )
    monkeypatch.setenv(
        "NETDEV_BACKENDS", "mock"
    )  # in one process, as the simulated GPU's threads do not survive a fork
    assert f"{op} in GPU memory" in cli(*QUICK, "--op", op, "--sizes", "0,100K", "--gpu").stdout
    assert asked == [0] * 4


def test_bench_shows_progress_apart_from_its_table():
    result = cli(*QUICK, "--sizes", "4k")
    assert "measuring 4 KiB" in result.stderr
    assert "socket on lo" in result.stdout


@pytest.mark.slow
def test_an_allreduce_says_that_it_ignores_the_protocol():
    assert "ignores --protocol" in cli(*QUICK, "--op", "allreduce", "--protocol", "tcp", "--sizes", "4K").stderr


def test_bench_notices_wrong_data(monkeypatch):
    monkeypatch.setenv("NETDEV_BACKENDS", "mock")
    monkeypatch.setattr("netdev_mock.channel.MockChannel._access", lambda _, item: item.work.finish(item.work.size))
    assert "wrong data" in cli(*QUICK, "--op", "write", "--sizes", "64", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--sizes", "lots"), 2, "not a size"),
        (("--addr", "lo"), 2, "'lo'"),
        (("--addr", "203.0.113.9"), 1, "203.0"),
        (("--page-size", "4K"), 2, "needs --op write"),
        (("--op", "read", "--page-size", "0"), 2, "one size above 0"),
        (("--op", "read", "--page-size", "1"), 2, "16 MiB is over 1,048,576 pages of 1 B"),
        (("--rails", "2", "--addr", "127.0.0.1"), 2, "one address a rail, for 2 rails"),
        (("--protocol", "shm", "--rails", "2"), 2, "SHM takes no"),
        (("--op", "allreduce", "--gpu"), 2, "do not apply"),
    ],
)
def test_bench_refuses_bad_arguments(arguments, status, message):
    assert message in cli(*QUICK, *arguments, status=status).stderr
