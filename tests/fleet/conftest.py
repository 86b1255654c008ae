import os
import socket
from pathlib import Path

import pytest
from cluster import Cluster

import forkd


@pytest.fixture(scope="session")
def running_cluster():
    assert socket.if_nameindex()[0][1] == "lo", "run these through tests/fleet/run"
    assert Path("/proc/1/cmdline").read_bytes().count(b"--inside"), "run these through tests/fleet/run"
    cluster = Cluster(Path(os.environ["FLEET_FOLDER"]))
    try:
        cluster.start()
        cluster.app_checksum = cluster.publish("app", 1)
        yield cluster
    finally:
        print(cluster.logs())
        cluster.stop()


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    with forkd.Client(running_cluster.gateways[0]) as client:
        for sandbox in client.list():
            sandbox.remove()


@pytest.fixture
def client(cluster):
    with forkd.Client(cluster.gateways[0]) as connected:
        yield connected


@pytest.fixture
def second(cluster):
    with forkd.Client(cluster.gateways[1]) as connected:
        yield connected
