import json
import socket
import ssl
import subprocess
import urllib.error
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import (
    KEYS,
    NODE_HTTP_IP,
    NODES,
    PROGRAMS,
    call_http,
    checksum,
    eventually,
    node_of,
    nomad_get,
    run,
    running_allocations,
)

import forkd
from forkd import proto


def test_600_sandboxes_spread_over_the_nodes_from_one_push(cluster, client, second):
    expected = cluster.publish("spread", 4)
    with ThreadPoolExecutor(8) as threads:
        made = list(threads.map(lambda n: (client, second)[n % 2].create("spread"), range(600)))
    spread = Counter(node_of(sandbox.id) for sandbox in made)
    print(spread)
    assert all(spread[name] >= 100 for name in NODES)
    assert {checksum(sandbox) for sandbox in second.list()} == {expected}
    assert {sandbox.id for sandbox in client.list()} == {sandbox.id for sandbox in made}
    eventually(lambda: client.status().sandboxes == 600)

    log = (cluster.folder / "registry.log").read_text().splitlines()
    downloads = Counter(line.split()[6] for line in log if '"GET /v2/team/spread/blobs/' in line)
    assert max(downloads.values()) == len(NODES)


def test_a_tag_that_moves_rolls_each_pool(cluster, client):
    def each_pool_serves(expected):
        for path in cluster.sockets.values():
            with forkd.Client(path) as node:
                if not any(pool.parked for pool in node.pools.list() if not pool.automatic):
                    return False
                with node.sandbox("pooled") as sandbox:
                    if sandbox.info.tier != proto.Sandbox.CLAIM or checksum(sandbox) != expected:
                        return False
        return True

    def groups_on(path):
        with forkd.Client(path) as node:
            return sum(pool.groups for pool in node.pools.list() if not pool.automatic)

    for seed in (2, 3):
        expected = cluster.publish("pooled", seed)
        eventually(lambda: each_pool_serves(expected))  # noqa: B023
    # A pool keeps its minimum for each sharing group, and may have begun with the group of another test's tenant.
    eventually(
        lambda: (
            [pool.parked for pool in client.pools.list() if not pool.automatic]
            == [2 * sum(map(groups_on, cluster.sockets.values()))]
        )
    )
    assert checksum(client.create("pooled")) == expected


def test_a_name_that_no_registry_has_is_not_found(client):
    with pytest.raises(forkd.NotFoundError, match="could not be pulled"):
        client.create("nothing")


def test_a_refusal_moves_on_to_another_node(cluster):
    with forkd.Client(cluster.gateways[0], api_key=KEYS["small"]) as small:
        made = [small.create("app") for _ in NODES]
        assert {node_of(sandbox.id) for sandbox in made} == set(NODES)
        with pytest.raises(forkd.ExhaustedError) as refusal:
            small.create("app", wait=0.05)
        assert refusal.value.resource == "tenant_sandboxes"


def test_a_retry_through_any_gateway_gives_the_same_sandbox(client, second):
    with ThreadPoolExecutor(6) as threads:
        made = threads.map(lambda n: (client, second)[n % 2].create("app", idempotency_key=f"k{n // 6}"), range(60))
        assert len({sandbox.id for sandbox in made}) == len(client.list()) == 10


def test_requests_with_one_key_get_one_sandbox_while_nodes_refuse_some(cluster):
    with (
        forkd.Client(cluster.gateways[0], api_key=KEYS["small"]) as first,
        forkd.Client(cluster.gateways[1], api_key=KEYS["small"]) as second,
        ThreadPoolExecutor(6) as threads,
    ):
        # The tenant has room for one on each node, and that room comes free while the requests go from node to node.
        for key in map(str, range(25)):
            blockers = [first.create("app") for _ in range(2)]
            creators = [threads.submit(each.create, "app", idempotency_key=key) for each in (first, second) * 2]
            for blocker in blockers:
                blocker.remove()
            made = {creator.result().id for creator in creators}
            assert [sandbox.id for sandbox in first.list()] == list(made)
            first.get(made.pop()).remove()


def test_a_sandbox_lives_a_whole_life_through_either_gateway(cluster, client, second):
    with second.events() as events:
        parent = client.create("app")
        assert events.read().sandbox.id == parent.id
    parent.run(["write", "0", "64", "9"], check=True)
    expected = checksum(parent)
    second.get(parent.id[:12]).pause()
    parent.resume()
    assert checksum(second.get(parent.branch().id)) == expected
    assert any(record.get("sandbox") == parent.id for record in second.audit())

    with forkd.Client(cluster.gateways[1]) as brief:
        tied = brief.create("app", remove_on_disconnect=True)
    eventually(lambda: client.get(tied.id).info.state == proto.Sandbox.ENDED)

    cluster.forkctl(cluster.gateways[0], "build", "built", "--probe", "--memory", "128M")
    assert cluster.forkctl(cluster.gateways[0], "run", "built", "--", "ping") == "pong"


def test_a_job_runs_once_and_names_its_sandbox_first(cluster, client):
    with client.events() as events:
        hostname = client.run("app", ["identity"], check=True).text.split()[0]
        assert events.read().sandbox.id == hostname
    assert [record["kind"] for record in client.audit(sandbox=hostname)] == ["created", "exec", "exit", "ended"]
    with pytest.raises(forkd.InvalidArgumentError, match="empty"):
        client.run("app", [], labels={"job": "empty"})
    assert list(client.audit(labels={"job": "empty"})) == []
    with pytest.raises(forkd.NotFoundError):
        client.run("nothing", ["ping"])
    assert client.list() == []


def test_tenants_stay_apart_and_find_their_own_snapshots_and_volumes(cluster):
    with (
        forkd.Client(cluster.gateways[0], api_key=KEYS["owner"]) as owner,
        forkd.Client(cluster.gateways[1], api_key=KEYS["owner"]) as again,
        forkd.Client(cluster.gateways[1], api_key=KEYS["other"]) as other,
    ):
        sandbox = owner.create("app")
        sandbox.commit("mine")
        assert {node_of(again.create("mine").id) for _ in range(6)} == {node_of(sandbox.id)}
        assert other.list() == []
        for attempt in (
            lambda: other.get(sandbox.id),
            lambda: other.create("mine"),
            lambda: other.create("owner@mine"),
        ):
            with pytest.raises(forkd.NotFoundError):
                attempt()

        for name in ("a", "b", "c", "c.cache"):
            owner.volumes.create(name, "16M")
        for name in "abc":
            holder = again.create("app", volumes=[forkd.Mount(name, "/work")])
            with pytest.raises(forkd.ConflictError, match=holder.id):
                owner.create("app", volumes=[forkd.Mount(name, "/work")])
            holder.remove()
        owner.create("app", volumes=[forkd.Mount("c", "/work"), forkd.Mount("c.cache", "/cache")])
        assert len(again.volumes.list()) == 4
        assert other.volumes.list() == []
    with pytest.raises(forkd.PermissionDeniedError), forkd.Client(cluster.gateways[0], api_key="wrong") as stranger:
        stranger.list()


def test_a_volume_streams_out_and_in(cluster):
    forkctl = f"{PROGRAMS}/forkctl --socket {cluster.gateways[0]} volume"
    run("bash", "-eo", "pipefail", "-c", f"{forkctl} create v; {forkctl} export v - | {forkctl} import - w")
    assert run("bash", "-c", f"cmp <({forkctl} export v -) <({forkctl} export w -) && {forkctl} rm v w") == ""


def test_the_http_api_is_served_by_each_gateway(cluster, client):
    first, second = map(cluster.gateway_http, range(2))
    eventually(
        lambda: (
            {f"{each['Address']}:{each['Port']}" for each in nomad_get("/v1/service/forkd-gateway")} == {first, second}
        )
    )

    def call(method, address, path, tenant, body=None):
        return call_http(address, method, path, {"X-API-Key": KEYS[tenant]}, body)

    made = call("POST", first, "/sandboxes", "owner", {"templateID": "app"})
    path = "/sandboxes/" + made["sandboxID"]
    assert call("GET", second, path, "owner")["sandboxID"] == made["sandboxID"]
    headers = {
        "E2b-Sandbox-Id": made["sandboxID"],
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": made["envdAccessToken"],
    }
    assert call_http(second, "GET", "/health", headers) is None
    with pytest.raises(urllib.error.HTTPError, match="404"):
        call("GET", second, path, "other")
    call("DELETE", second, path, "owner")
    assert client.list() == []


def test_only_a_gateways_certificate_opens_a_node(cluster):
    node = nomad_get("/v1/service/forkd-node")[0]
    run(PROGRAMS.parents[1] / "tools/nomad/make-certificates", cluster.folder / "foreign")

    def first_report(certificate):
        context = ssl.create_default_context(cafile=cluster.folder / "tls/authority.pem")
        if certificate:
            context.load_cert_chain(cluster.folder / f"{certificate}.pem", cluster.folder / f"{certificate}.key")
        plain = socket.create_connection((node["Address"], node["Port"]))
        try:
            with context.wrap_socket(plain, server_hostname="node.forkd") as stream:
                stream.sendall(b"\0\0\0\4\x08\x01\x10\x01")
                return stream.recv(4)
        except (ssl.SSLError, ConnectionError):
            return b""

    assert first_report("tls/gateway")
    assert not any(map(first_report, [None, "tls/node", "foreign/gateway"]))


def test_nomad_finds_each_node_healthy(cluster):
    def statuses():
        allocations = running_allocations("forkd-node", len(NODES))
        checks = [nomad_get(f"/v1/client/allocation/{each['ID']}/checks") for each in allocations]
        return [check["Status"] for each in checks for check in each.values()]

    eventually(lambda: statuses() == ["success"] * len(NODES))


def test_keep_unties_sandboxes_on_several_nodes_from_their_client(cluster, client):
    def keep(caller, *sandboxes):
        return caller.call(proto.Request(keep=proto.KeepRequest(sandboxes=[each.id for each in sandboxes])))

    with forkd.Client(cluster.gateways[0], api_key=KEYS["small"]) as brief:
        # This tenant has room for one sandbox on each node.
        *kept, dropped = (brief.create("app", remove_on_disconnect=True) for _ in NODES)
        assert keep(brief, *kept).HasField("done")
        with forkd.Client(cluster.gateways[1], api_key=KEYS["other"]) as other, pytest.raises(forkd.NotFoundError):
            keep(other, dropped)
    eventually(lambda: client.get(dropped.id).info.state == proto.Sandbox.ENDED)
    assert [checksum(client.get(each.id)) for each in kept] == [cluster.app_checksum] * len(kept)
    with pytest.raises(forkd.ForkdError, match=dropped.id):
        keep(client, kept[0], dropped)


def test_the_benchmark_compares_a_gateway_with_a_node(cluster, pytestconfig):
    command = [PROGRAMS / "forkd-bench", "gateway", "--json", "--snapshot", "app"]
    command += ["--gateway", cluster.gateways[0], "--gateway-http", cluster.gateway_http(0)]
    command += ["--node", cluster.sockets[NODES[0]], "--node-http", f"{NODE_HTTP_IP}:{cluster.node_port(NODES[0])}"]
    command += ["--key", KEYS["owner"], "--neighbour-key", KEYS["other"]]
    full = pytestconfig.getoption("full_benchmark")
    command += ["--requests", "200"] if full else ["--requests", "20", "--clients", "4", "--listed", "20"]
    results = json.loads(subprocess.check_output(command, text=True))
    print(*(f"{name}: {value}" for name, value in results.items()), sep="\n")
    assert {"direct_create_us", "gateway_connect_us", "http_command_ratio", "creations_per_second"} <= results.keys()
    assert results["gateway_lists_mib"] > 0
