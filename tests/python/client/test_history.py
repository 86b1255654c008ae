"""The audit log, and the history of a snapshot's name."""

from datetime import datetime, timedelta


def test_the_audit_log_is_read_by_sandbox_label_kind_and_time(client):
    with client.sandbox("probe", labels={"agent": "reviewer"}) as sandbox:
        sandbox.run(["ping"])
    assert [record["kind"] for record in client.audit(sandbox=sandbox.id)] == ["created", "exec", "exit", "ended"]
    commands = list(
        client.audit(labels={"agent": "reviewer"}, kinds=["exec"], since=datetime.now() - timedelta(hours=1))
    )
    assert (commands[-1]["sandbox"], commands[-1]["argv"]) == (sandbox.id, ["ping"])
    assert list(client.audit(since=datetime.now() + timedelta(hours=1))) == []


def test_a_name_is_rolled_back(client):
    with client.sandbox("probe") as sandbox:
        first, second = sandbox.commit("moving"), sandbox.commit("moving")
    assert client.snapshots.inspect("moving").id == second.id
    assert client.snapshots.rollback("moving").id == first.id != second.id
    client.snapshots.remove("moving")
