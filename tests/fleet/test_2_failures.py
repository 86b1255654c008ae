"""The last of these leaves the cluster a node short."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from cluster import NODES, checksum, eventually, listener_pid, node_of

import forkd


def answers(client, sandbox_id):
    return client.get(sandbox_id).run(["ping"]).text == "pong\n"


def one_on_each_node(cluster):
    made = {}
    for name, path in cluster.sockets.items():
        with forkd.Client(path) as node:
            made[name] = node.create("app").id
    return made


@contextmanager
def load(*clients):
    """Creates sandboxes all the while, and yields their IDs as they come. No request may fail."""
    made, done = [], threading.Event()

    def create(client):
        while not done.wait(0.01):
            made.append(client.create("app").id)

    with ThreadPoolExecutor(4) as threads:
        workers = [threads.submit(create, clients[index % len(clients)]) for index in range(4)]
        try:
            eventually(lambda: len(made) > 30 and set(map(node_of, made)) == set(NODES))
            yield made
            before = len(made)
            eventually(lambda: len(made) > before + 60)
        finally:
            done.set()
            for worker in workers:
                worker.result()


@contextmanager
def draining(cluster, name):
    cluster.nomad("node", "drain", "-enable", "-ignore-system", "-yes", "-detach", cluster.machine(name))
    try:
        yield set(NODES) - {name}
    finally:
        cluster.nomad("node", "drain", "-disable", "-yes", cluster.machine(name))
        cluster.nomad("node", "eligibility", "-enable", cluster.machine(name))
        cluster.await_nodes(NODES)


def test_a_draining_node_gets_nothing_new_and_its_sandboxes_carry_on(cluster, client):
    running = one_on_each_node(cluster)
    # A drain would also stop a gateway on that machine, at a moment of Nomad's choosing.
    name = min(set(NODES) - set(cluster.gateway_machines()))
    with draining(cluster, name) as others:
        cluster.await_nodes(others)
        assert {node_of(client.create("app").id) for _ in range(20)} == others
        assert answers(client, running[name])


def test_a_drain_moves_a_gateway_and_loses_no_sandbox(cluster, client):
    running = one_on_each_node(cluster)
    name, pid = cluster.gateway_machines()[0], listener_pid(cluster.gateways[0])
    with draining(cluster, name) as others:
        eventually(lambda: listener_pid(cluster.gateways[0]) != pid)
        cluster.await_nodes(others)
        eventually(lambda: len(machines := cluster.gateway_machines()) == 2 and set(machines) <= others)
        with forkd.Client(cluster.gateways[0]) as moved:
            # A node that it has yet to reach looks the same as one that drains.
            eventually(lambda: all(answers(moved, each) for each in running.values()))


def test_sandboxes_work_and_start_while_nomads_server_is_down(cluster, client):
    running = one_on_each_node(cluster)
    cluster.kill("server")
    try:
        eventually(lambda: not cluster.features()["Nomad"].available)
        assert all(answers(client, each) for each in running.values())
        assert checksum(client.create("app")) == cluster.app_checksum
    finally:
        cluster.start_server()
    eventually(lambda: cluster.features()["Nomad"].available)
    assert all(answers(client, each) for each in running.values())


def test_killing_a_gateway_loses_no_sandbox(cluster, client, second):
    with load(client) as made:
        theirs = [second.create("app").id for _ in range(30)]
        os.kill(listener_pid(cluster.gateways[1]), signal.SIGKILL)
    assert all(answers(client, each) for each in made + theirs)
    cluster.await_nodes(NODES)


def test_a_daemon_that_crashes_in_mid_request_leaves_no_duplicate(cluster, client, second):
    with load(client, second) as made:
        pid = listener_pid(cluster.sockets["ash"])
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: listener_pid(cluster.sockets["ash"]) != pid)
    cluster.await_nodes(NODES)
    eventually(lambda: {sandbox.id for sandbox in client.list()} <= set(made))
    assert {each for each in made if node_of(each) != "ash"} <= {sandbox.id for sandbox in client.list()}


def test_killing_a_node_under_load_loses_only_its_sandboxes(cluster, client, second):
    with load(client, second) as made:
        cluster.kill_machine("cedar")
    lost = {each for each in made if node_of(each) == "cedar"}
    assert lost
    for each in lost:
        with pytest.raises(forkd.UnavailableError, match=f"{each} is lost"):
            client.get(each)
    assert all(answers(second, each) for each in set(made) - lost)
    assert {sandbox.id for sandbox in client.list()} == set(made) - lost
    assert not cluster.features()["node cedar"].available
