"""A gateway's links to its nodes serve one client after another, and carry nothing over."""

import socket
import struct
import urllib.error
from pathlib import Path

import pytest
from cluster import HANG_LIMIT, KEYS, NODES, call_http, eventually

import forkd
from forkd import proto


def links(cluster):
    """The gateways' ends of their connections to nodes, including those that have closed within the last minute."""
    nodes = {f"0100007F:{cluster.node_port(name):04X}" for name in NODES}
    pairs = [set(line.split()[1:3]) for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {end for pair in pairs if pair & nodes for end in pair - nodes}


def frame(request):
    return struct.pack(">I", request.ByteSize()) + request.SerializeToString()


def first_reply(path, *requests):
    """Sends the requests in one write, and returns the first reply to the last of them."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.settimeout(HANG_LIMIT)
        connection.connect(str(path))
        connection.sendall(b"".join(map(frame, requests)))
        while True:
            reply = proto.Reply.FromString(replies.read(*struct.unpack(">I", replies.read(4))))
            if reply.id == requests[-1].id:
                return reply


def authenticate(key):
    return proto.Request(id=1, authenticate=proto.AuthenticateRequest(key=key))


def test_clients_in_turn_share_links_and_each_has_only_its_own_identity(cluster, client):
    address = cluster.gateway_http(0)
    made = {
        name: call_http(address, "POST", "/v2/sandboxes", {"X-API-Key": KEYS[name]}, {"templateID": "app"})["sandboxID"]
        for name in ("owner", "other")
    }
    before = links(cluster)
    for _ in range(25):
        with forkd.Client(cluster.gateways[0]) as administrator:
            assert {sandbox.id for sandbox in administrator.list()} == set(made.values())
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            call_http(address, "GET", "/sandboxes", {"X-API-Key": "forkd_wrong"})
        refusal.value.close()
        for name, own in made.items():
            assert [
                each["sandboxID"] for each in call_http(address, "GET", "/sandboxes", {"X-API-Key": KEYS[name]})
            ] == [own]
    # These 100 clients have used 250 links, each of which would otherwise be a new connection.
    assert len(links(cluster) - before) < 25


def test_drafts_and_tied_sandboxes_end_with_their_client(cluster):
    with forkd.Client(cluster.gateways[0], api_key=KEYS["owner"]) as brief:
        tied = brief.create("app", remove_on_disconnect=True)
        draft = brief.call(proto.Request(commit=proto.CommitRequest(sandbox=tied.id, draft=True))).snapshot.id
        assert brief.snapshots.inspect(draft).id == draft

    def all_gone():
        with forkd.Client(cluster.gateways[0], api_key=KEYS["owner"]) as later:
            try:
                later.snapshots.inspect(draft)
            except forkd.NotFoundError:
                return later.list() == []
        return False

    eventually(all_gone)


def test_a_client_that_leaves_in_mid_stream_leaves_its_link_clean(cluster, client):
    # The list of these is longer than all buffers on its way, so the node is still sending when the client goes.
    made = client.create_many("app", 100, labels={"filler": "x" * 30000})
    before = links(cluster)
    for _ in range(20):
        assert not first_reply(cluster.gateways[0], proto.Request(id=1, list_sandboxes={})).last
        with forkd.Client(cluster.gateways[0], api_key=KEYS["other"]) as other:
            assert other.list() == []
    assert len(links(cluster) - before) < 20
    assert len(client.list()) == len(made)


def test_a_key_that_is_removed_stops_working_on_links_that_it_has_used(cluster):
    with forkd.Client(cluster.sockets[NODES[0]]) as node:
        key = node.keys.create("passing")
        with forkd.Client(cluster.sockets[NODES[0]], api_key=key.secret) as tenant:
            request = proto.Request()
            request.tokens.sandbox = tenant.create("app").id
            token = tenant.call(request).tokens.sandbox_token
        address, headers = cluster.gateway_http(0), {"E2b-Sandbox-Id": request.tokens.sandbox, "X-Access-Token": token}
        for _ in range(3):
            call_http(address, "GET", "/health", headers)
        node.keys.remove(key.id)
    with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
        call_http(address, "GET", "/health", headers)
    refusal.value.close()


def test_a_wrong_key_is_refused_even_if_it_is_cancelled_or_no_node_is_needed(cluster):
    cancel, listing = proto.Request(id=1), proto.Request(id=2, list_sandboxes=proto.ListSandboxesRequest())
    cancel.cancel.SetInParent()
    for requests in [cancel, listing], [proto.Request(id=2, keep=proto.KeepRequest())]:
        for path in cluster.sockets[NODES[0]], cluster.gateways[0]:
            assert first_reply(path, authenticate("wrong"), *requests).error.code == proto.Error.PERMISSION_DENIED
