"""Waits for a condition, under a deadline that only a fault should reach."""

import time
from collections.abc import Callable
from typing import Any

HANG_LIMIT = 300


def eventually(
    condition: Callable[[], Any], limit: float = HANG_LIMIT, not_yet: tuple[type[Exception], ...] = ()
) -> Any:
    """Returns the first true value. Until the deadline, an exception in `not_yet` counts as false."""
    deadline = time.monotonic() + limit
    while True:
        try:
            if value := condition():
                return value
        except not_yet:
            if time.monotonic() > deadline:
                raise
        else:
            assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.05)
