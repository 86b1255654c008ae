"""A test that takes `connect` or `client` runs twice: on the blocking API, and on the asyncio one."""

import asyncio
import inspect
import threading
from contextlib import AbstractAsyncContextManager, ExitStack

import pytest
from own_daemon import OwnDaemon

import forkd

CONFIG = """
[tenants.small]
sandboxes = 1

[tenants.slow]
creations_per_second = 0.01
"""


class Awaited:
    """Lets blocking code use an object of forkd.aio, whose coroutines run on another thread's loop."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _wrap(self, value):
        if inspect.iscoroutine(value):
            value = asyncio.run_coroutine_threadsafe(value, self._loop).result()
        if isinstance(value, list):
            return [self._wrap(element) for element in value]
        if inspect.ismethod(value):
            return lambda *arguments, **options: self._wrap(value(*arguments, **options))
        ours = type(value).__module__.startswith("forkd.aio") or isinstance(value, AbstractAsyncContextManager)
        return Awaited(value, self._loop) if ours else value

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *error):
        return self.__aexit__(*error)

    def __iter__(self):
        try:
            while True:
                yield self.__aiter__().__anext__()
        except StopAsyncIteration:
            return


@pytest.fixture(scope="session")
def loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["sync", "aio"])
def connect(request, loop):
    def make(socket, **options):
        if request.param == "sync":
            return clients.enter_context(forkd.Client(socket, **options))
        return clients.enter_context(Awaited(forkd.aio.Client(socket, **options), loop))

    with ExitStack() as clients:
        yield make


@pytest.fixture(scope="session")
def probe_daemon():
    with OwnDaemon("kvm", CONFIG) as daemon:
        daemon.forkctl("build", "probe", "--probe", "--memory", "128M")
        yield daemon


@pytest.fixture
def daemon(probe_daemon):
    yield probe_daemon
    with forkd.Client(probe_daemon.socket) as client:
        for sandbox in client.list():
            with sandbox:
                pass


@pytest.fixture
def client(daemon, connect):
    return connect(daemon.socket)
