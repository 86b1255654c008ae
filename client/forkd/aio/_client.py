"""The way in."""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from .. import _messages, _wire, errors, proto
from ..values import Path, SandboxOptions
from ._catalog import Keys, Pools, Snapshots, Volumes
from ._connection import Session
from ._sandbox import Sandbox
from ._streams import Stream, accepted

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Client:
    """Talks to the daemon at `socket`, by default where forkctl looks, as the tenant of `api_key` or $FORKD_API_KEY.

    It connects on first use, and again after the daemon has restarted. The blocking client may be shared by
    threads, and the asyncio one by the tasks of one event loop.
    """

    def __init__(self, socket: Path | None = None, *, api_key: str | None = None) -> None:
        # An empty key, as from a variable that is not set, must not fall back to this user's own rights.
        if api_key == "":
            raise ValueError("api_key is empty")
        path = _wire.default_socket_path() if socket is None else os.fspath(socket)
        self._session = Session(path, api_key or os.environ.get("FORKD_API_KEY"))
        self.snapshots = Snapshots(self._session)
        self.pools = Pools(self._session)
        self.volumes = Volumes(self._session)
        self.keys = Keys(self._session)

    def __repr__(self) -> str:
        return f"<Client of {self._session.path}>"

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels all open calls. Sandboxes stay, unless they have `remove_on_disconnect`."""
        self._session.close()

    @asynccontextmanager
    async def sandbox(self, snapshot: str, **options: Unpack[SandboxOptions]) -> AsyncIterator[Sandbox]:
        """A sandbox for the length of a `with` block. The daemon removes it even if this process is killed."""
        tied = options.setdefault("remove_on_disconnect", True)
        sandbox = await self.create(snapshot, **options)
        try:
            yield sandbox
        finally:
            gone = (errors.NotFoundError, errors.UnavailableError, errors.CancelledError)
            with suppress(*gone) if tied else suppress(errors.NotFoundError):
                await sandbox.remove()

    async def create(self, snapshot: str, *, idempotency_key: str = "", **options: Unpack[SandboxOptions]) -> Sandbox:
        """Forks a sandbox that lasts until it is removed or its `ttl` runs out."""
        return (await self.create_many(snapshot, 1, idempotency_key=idempotency_key, **options))[0]

    async def create_many(
        self, snapshot: str, count: int, *, idempotency_key: str = "", **options: Unpack[SandboxOptions]
    ) -> builtins.list[Sandbox]:
        """Forks that many, or none."""
        if count < 1:
            raise ValueError("count must be 1 or more")
        request = proto.CreateRequest(
            snapshot=snapshot, count=count, idempotency_key=idempotency_key, options=_messages.sandbox_options(options)
        )
        made = await self._session.make_sandboxes(proto.Request(create=request))
        return [Sandbox(self._session, info) for info in made]

    async def get(self, id: str) -> Sandbox:
        """Finds a sandbox by its ID or a prefix of that, also one that has lately ended."""
        return Sandbox(self._session, (await self.call(proto.Request(inspect=proto.SandboxRef(id=id)))).sandbox)

    async def list(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[Sandbox]:
        reply = await self.call(proto.Request(list_sandboxes=proto.ListSandboxesRequest(labels=labels)))
        return [Sandbox(self._session, info) for info in reply.sandboxes.sandboxes]

    async def status(self) -> proto.Status:
        return (await self.call(proto.Request(status=proto.StatusRequest()))).status

    async def metrics(self) -> str:
        """In Prometheus's text format."""
        return (await self.call(proto.Request(metrics=proto.MetricsRequest()))).metrics.text

    async def events(self) -> Stream[proto.Event]:
        """Gives each change to a sandbox from the moment that this returns."""
        call = await self._session.open(proto.Request(events=proto.EventsRequest()), own_connection=True)
        return Stream(await accepted(call), lambda reply: [reply.event] if reply.HasField("event") else [])

    async def audit(
        self,
        *,
        sandbox: str = "",
        tenant: str = "",
        labels: Mapping[str, str] | None = None,
        kinds: Sequence[str] = (),
        since: datetime | None = None,
    ) -> Stream[dict[str, Any]]:
        """Gives the audit log's records that meet all that is given, as docs/audit.md describes them."""
        request = proto.AuditRequest(
            sandbox=sandbox,
            tenant=tenant,
            labels=labels,
            kinds=_messages.listed("kinds", kinds),
            since_unix_ns=0 if since is None else max(0, round(since.timestamp() * 1e6) * 1000),
        )
        call = await self._session.open(proto.Request(audit=request), own_connection=True)
        return Stream(await accepted(call), lambda reply: map(json.loads, reply.audit.lines))

    async def call(self, request: proto.Request) -> proto.Reply:
        """Makes any call that takes no input and ends by itself, and returns its replies merged into one."""
        own = proto.Request()
        own.CopyFrom(request)
        return await self._session.call(own)
