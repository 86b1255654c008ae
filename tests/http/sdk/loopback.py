"""Keeps E2B's SDKs away from the hosted service, which is their default."""

import re
from collections.abc import Mapping

URLS = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")


def is_in_the_way(name: str) -> bool:
    return name.startswith("E2B_") or name.lower().endswith("_proxy")


def variables_for(port: int, key: str) -> dict[str, str]:
    # With the domain, even a host name that an SDK builds by itself stays here.
    return {**dict.fromkeys(URLS, f"http://127.0.0.1:{port}"), "E2B_DOMAIN": f"localhost:{port}", "E2B_API_KEY": key}


def require_loopback(environment: Mapping[str, str]) -> None:
    patterns = {**dict.fromkeys(URLS, r"http://127\.0\.0\.1:\d+"), "E2B_DOMAIN": r"localhost:\d+"}
    for name, pattern in patterns.items():
        if not re.fullmatch(pattern, environment.get(name, "")):
            raise RuntimeError(f"refusing to run an SDK: {name} must point to loopback")
    if others := [name for name in environment if is_in_the_way(name) and name not in (*patterns, "E2B_API_KEY")]:
        raise RuntimeError(f"refusing to run an SDK: {others} could lead it elsewhere")
