"""Every --help, and completion. Both follow forkctl's own table of commands."""

import os
import re
import shlex
import subprocess

import pytest

import forkd


def forkctl(prefix, *words):
    return subprocess.run([prefix / "bin/forkctl", *words], check=True, capture_output=True, text=True).stdout


def section(help, title):
    found = re.search(rf"^{title}:\n((?:  .*\n?)+)", help, re.MULTILINE)
    return found[1] if found else ""


def walk(prefix, words=()):
    help = forkctl(prefix, *words, "--help")
    inner = re.findall(r"^  (\S+)", section(help, "Subcommands"), re.MULTILINE)
    yield words, help, inner
    for name in inner:
        yield from walk(prefix, (*words, name))


def test_each_help_has_an_example_of_its_own_command_with_options_that_exist(prefix):
    helps = {words: help for words, help, _ in walk(prefix)}
    assert {("run",), ("snapshot", "ls"), ("pool", "set")} <= helps.keys()
    for words, help in helps.items():
        examples = [shlex.split(line.partition(" -- ")[0]) for line in section(help, "Example").splitlines()]
        assert any(example[: len(words) + 1] == ["forkctl", *words] for example in examples), words
        for example in examples:
            command = max((known for known in helps if tuple(example[1 : len(known) + 1]) == known), key=len)
            for flag in re.findall(r" (--[a-z-]+)", " ".join(example).partition(" | ")[0]):
                assert re.search(rf"{flag}\b", section(helps[command], "Options")), (command, flag)
    daemon_help = subprocess.run([prefix / "bin/forkd", "--help"], check=True, capture_output=True, text=True).stdout
    assert section(daemon_help, "Example").startswith("  forkd --")


def test_each_command_and_option_completes(prefix):
    for words, help, inner in walk(prefix):
        if inner:
            assert forkctl(prefix, "__complete", *words, "").split() == sorted(inner)
        flags = re.findall(r"^  (-\S+)", section(help, "Options"), re.MULTILINE)
        assert forkctl(prefix, "__complete", *words, "-").split() == sorted(",".join(flags).split(","))


def complete_in_bash(prefix, socket, line):
    """As bash calls the function, which is with words split at colons too."""
    words = re.findall(r":|[^ :]+", line) + [""] * line.endswith(" ")
    script = f"""
        . /usr/share/bash-completion/bash_completion
        . {prefix}/share/bash-completion/completions/{words[0]}
        COMP_LINE=$1 COMP_POINT=${{#1}} COMP_WORDS=("${{@:2}}") COMP_CWORD=$(($# - 2))
        _{words[0]} "$2" "${{COMP_WORDS[-1]}}"
        echo "${{COMPREPLY[@]}}"
    """
    environment = {**os.environ, "PATH": f"{prefix}/bin:{os.environ['PATH']}", "FORKD_SOCKET": str(socket)}
    command = ["bash", "-c", script, "bash", line, *words]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("forkctl sn", ["snapshot"]),
        ("forkctl pool ", ["ls", "rm", "set"]),
        ("forkctl create --on-timeout ", ["pause", "remove"]),
        ("forkctl run --ttl 1h -i pr", ["probe:latest"]),
        ("forkctl snapshot verify probe:l", ["latest"]),
        ("forkctl run probe ", []),
        ("forkctl run probe -- -", []),
        ("forkd --state", ["--state-dir"]),
    ],
)
def test_bash_completes(prefix, installed_daemon, line, expected):
    assert complete_in_bash(prefix, installed_daemon.socket, line) == expected


def test_sandboxes_complete_from_the_daemon_that_is_named_and_quietly_not_without_one(prefix, installed_daemon):
    with forkd.Client(installed_daemon.socket) as client, client.sandbox("probe") as sandbox:
        line = f"forkctl --socket {installed_daemon.socket} rm other "
        assert complete_in_bash(prefix, "/nonexistent", line) == [sandbox.id]
    assert forkctl(prefix, "__complete", "rm", "") == ""


def test_zsh_completes(prefix, tmp_path):
    script = f"""
        zmodload zsh/zpty
        zpty shell zsh -f
        zpty -w shell 'path=({prefix}/bin $path) fpath=({prefix}/share/zsh/site-functions $fpath)'
        zpty -w shell 'autoload compinit; compinit -u -D; bindkey -e'
        zpty -w shell $'forkctl snapshot veri\\t\\C-aecho got-${{:-it}} '
        zpty -r shell seen '*got-it*snapshot*\n'
        print -r -- $seen
    """
    seen = subprocess.run(["zsh", "-fc", script], check=True, capture_output=True, text=True, timeout=300).stdout
    assert "got-it forkctl snapshot verify" in seen
