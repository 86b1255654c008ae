import os
import socket
from pathlib import Path

import pytest
from cluster import Cluster

import forkd


def pytest_addoption(parser):
    parser.addoption("--reverse", action="store_true", help="runs the tests from the last to the first")
    parser.addoption("--full-benchmark", action="store_true", help="gives the benchmark the sizes of docs/fleet.md")


def pytest_collection_modifyitems(config, items):
    if config.getoption("reverse"):
        items.reverse()


@pytest.fixture(scope="session")
def running_cluster():
    assert socket.if_nameindex()[0][1] == "lo", "run these through tests/fleet/run"
    assert Path("/proc/1/cmdline").read_bytes().count(b"--inside"), "run these through tests/fleet/run"
    cluster = Cluster(Path(os.environ["FLEET_FOLDER"]))
    try:
        cluster.start()
        yield cluster
    finally:
        print(cluster.logs())
        cluster.stop()


@pytest.fixture
def cluster(running_cluster):
    running_cluster.reset()
    return running_cluster


@pytest.fixture
def client(cluster):
    with forkd.Client(cluster.gateways[0]) as connected:
        yield connected


@pytest.fixture
def second(cluster):
    with forkd.Client(cluster.gateways[1]) as connected:
        yield connected
