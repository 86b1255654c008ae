import subprocess

import pytest
from own_daemon import BUILD, OwnDaemon


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where `cmake --install` has put everything."""
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True, stdout=subprocess.DEVNULL)
    return prefix


@pytest.fixture(scope="session")
def installed_daemon(prefix):
    with OwnDaemon("kvm", programs=prefix / "bin") as daemon:
        daemon.forkctl("build", "probe", "--probe", "--memory", "128M")
        yield daemon
