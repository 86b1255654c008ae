"""A test that checks nothing must not look like one that has passed."""

import shutil
import subprocess
import sys

from own_daemon import BUILD, REPOSITORY

SAMPLE_SUITE = BUILD / "bin/sample_suite"


def run_ctest(folder, **commands):
    """Runs the commands as tests, with this build's settings for CTest."""
    shutil.copy(BUILD / "CTestCustom.cmake", folder)
    tests = [" ".join(f"[=[{word}]=]" for word in (name, *command)) for name, command in commands.items()]
    (folder / "CTestTestfile.cmake").write_text("".join(f"add_test({test})\n" for test in tests))
    return subprocess.run(["ctest", "--test-dir", folder], capture_output=True, text=True)


def test_a_filter_that_matches_no_case_fails():
    assert subprocess.run([SAMPLE_SUITE, "skips"]).returncode == 0
    assert subprocess.run([SAMPLE_SUITE, "[long]"]).returncode != 0
    assert subprocess.run([SAMPLE_SUITE, "skips,misspelt", "--warn", "NoAssertions"]).returncode != 0


def test_the_summary_gives_each_skip_with_its_reason(tmp_path):
    (tmp_path / "test_sample.py").write_text("import pytest\ndef test_it(): pytest.skip('no sample module')\n")
    settings = REPOSITORY / "tests/python/pytest.ini"
    result = run_ctest(
        tmp_path,
        in_catch=[SAMPLE_SUITE, "skips", "--warn", "NoAssertions"],
        in_pytest=[sys.executable, "-m", "pytest", "--config-file", settings, tmp_path / "test_sample.py"],
    )
    assert result.returncode == 0
    catch_line, pytest_line = result.stdout.split("The following checks were skipped:\n")[1].splitlines()
    assert catch_line.startswith("\tin_catch: skips: this machine has no sample device")
    assert catch_line.endswith("a line of Catch2")
    assert pytest_line.startswith("\tin_pytest: ") and pytest_line.endswith("test_sample.py:2: no sample module")


def test_a_skip_hides_no_failure(tmp_path):
    result = run_ctest(tmp_path, both=[SAMPLE_SUITE])
    assert result.returncode != 0
    assert "\tboth: skips: " in result.stdout
