from collections.abc import Iterator

import pytest
from harness import Client, Daemon


@pytest.fixture
def daemon() -> Iterator[Daemon]:
    own = Daemon("kvm")
    try:
        own.start()
        own.forkctl("build", "probe", "--probe", "--memory", "128M")
        yield own
    finally:
        own.close()


@pytest.fixture
def alice(daemon: Daemon) -> Client:
    return daemon.tenant("alice")
