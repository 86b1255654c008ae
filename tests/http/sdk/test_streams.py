"""What needs a Linux guest and no SDK: the proxy to its ports, and back-pressure."""

import os
import re
import time
from http.client import IncompleteRead

import pytest
from harness import envelope, read_to_end
from waiting import eventually


@pytest.fixture
def sandbox(alice):
    made = alice.create("app", timeout=3600)
    yield made
    alice.expect(204, "DELETE", f"/sandboxes/{made['sandboxID']}")


def test_a_port_gets_the_request_but_no_credential(daemon, alice, sandbox):
    secrets = {
        **alice.headers,
        "X-Access-Token": sandbox["envdAccessToken"],
        "E2b-Traffic-Access-Token": sandbox["trafficAccessToken"],
    }
    visitor = daemon.client({**secrets, "Authorization": "Bearer own"}).to(sandbox, 8080)
    fields = visitor.expect(200, "GET", "/")["fields"]
    assert set(fields) == {"host", "accept-encoding", "authorization", "connection"}
    assert visitor.request("HEAD", "/").headers["Content-Length"] != "0"
    body = os.urandom(1 << 20)
    assert visitor.request("POST", "/", body).body == body
    assert visitor.request("POST", "/", iter([b"in ", b"chunks"])).body == b"in chunks"
    assert visitor.request("GET", "/unframed").body == b"to the end"
    assert "cannot reach port 8081" in alice.to(sandbox, 8081).expect(502, "GET", "/")["message"]
    daemon.tenant("bob").to(sandbox, 8080).expect(502, "GET", "/")


def test_a_public_port_needs_no_credential(daemon, alice):
    public = alice.create("app", network={"allowPublicTraffic": True})
    assert daemon.client({"Host": f"8080-{public['sandboxID']}.a.test"}).expect(200, "GET", "/a")["path"] == "/a"
    alice.expect(204, "DELETE", f"/sandboxes/{public['sandboxID']}")


def test_a_hostile_server_spoils_only_its_own_response(alice, sandbox):
    visitor = alice.to(sandbox, 8080)
    for path in "/garbage", "/silence", "/switch":
        visitor.expect(502, "GET", path)
    assert visitor.request("GET", "/switch", headers={"Connection": "Upgrade", "Upgrade": "h2c"}).status == 502
    with pytest.raises(IncompleteRead):
        visitor.request("GET", "/short")
    with alice.dial(visitor.head("GET", "/twice") + alice.head("GET", "/sandboxes", "Connection: close")) as connection:
        stream = read_to_end(connection)
    assert re.findall(rb"HTTP/1\.1 (\d+)", stream) == [b"200", b"200"]
    assert sandbox["sandboxID"].encode() in stream


def test_a_client_that_does_not_read_holds_back_its_command_alone(daemon, sandbox):
    holder = daemon.holder(sandbox)
    body = envelope({"process": {"cmd": "cat", "args": ["/dev/zero"]}, "tag": "flood"})
    head = holder.head(
        "POST", "/process.Process/Start", "Content-Type: application/connect+json", f"Content-Length: {len(body)}"
    )
    with holder.dial(head + body):
        (process,) = eventually(lambda: holder.expect(200, "POST", "/process.Process/List", {})["processes"])

        def written():
            return int(
                re.search(rb"wchar: (\d+)", holder.request("GET", f"/files?path=/proc/{process['pid']}/io").body)[1]
            )

        def stands_still():
            before = written()
            assert before < 64 << 20
            time.sleep(1)
            return before > 0 and before == written()

        eventually(stands_still)
    holder.expect(200, "POST", "/process.Process/SendSignal", {"process": {"tag": "flood"}, "signal": "SIGNAL_SIGTERM"})
    eventually(lambda: holder.expect(200, "POST", "/process.Process/List", {})["processes"] == [])


def test_a_long_listing_comes_whole_and_a_missing_program_is_named(daemon, sandbox):
    holder = daemon.holder(sandbox)
    # Long names fill several batches with few files.
    script = "mkdir many; cd many; name=$(printf %0240d 0); for n in {1..2500}; do : >$name$n; done"
    assert holder.start("bash", "-c", script).messages[-2]["event"]["end"]["exitCode"] == 0
    entries = holder.expect(200, "POST", "/filesystem.Filesystem/ListDir", {"path": "many"})["entries"]
    assert len({entry["path"] for entry in entries}) == len(entries) == 2500
    (outcome,) = holder.start("/bin/missing").messages
    assert outcome["error"]["code"] == "invalid_argument"
    assert "/bin/missing" in outcome["error"]["message"]
