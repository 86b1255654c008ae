import shutil
import socket
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster

import forkd


@pytest.fixture(scope="session")
def running_cluster():
    assert socket.if_nameindex()[0][1] == "lo", "run these through tests/fleet/run"
    assert Path("/proc/1/cmdline").read_bytes().count(b"--inside"), "run these through tests/fleet/run"
    # A short path, as those of sockets must be.
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="fleet-", dir="/var/tmp")))
    try:
        cluster.start()
        cluster.app_checksum = cluster.publish("app", 1)
        yield cluster
    finally:
        print(cluster.logs())
        cluster.stop()
        shutil.rmtree(cluster.folder, ignore_errors=True)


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
