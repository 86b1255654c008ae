import os
import subprocess
from pathlib import Path

import pytest
from loopback import require_loopback, variables_for


@pytest.mark.parametrize("package", ["e2b", "e2b-2.45"])
def test_the_javascript_sdk(sdk_environment, package):
    suite = Path(__file__).with_name("javascript.mjs")
    subprocess.run(["node", "--test-reporter", "spec", suite, package], check=True)


@pytest.mark.parametrize("name", ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_DOMAIN"])
def test_no_sdk_runs_unless_it_points_to_loopback(name):
    good = variables_for(1, "")
    require_loopback(good)
    for value in "", "http://127.0.0.1:1@elsewhere.test":
        with pytest.raises(RuntimeError, match=name):
            require_loopback({**good, name: value})
    # No package is named, so not even a broken guard could load one.
    environment = {**good, name: "", "PATH": os.environ["PATH"]}
    result = subprocess.run(
        ["node", Path(__file__).with_name("javascript.mjs")], env=environment, capture_output=True, text=True
    )
    assert result.returncode != 0
    assert f"refusing to run an SDK: {name}" in result.stderr
