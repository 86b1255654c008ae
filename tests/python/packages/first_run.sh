#!/bin/bash
# What a new user types, in a root that has nothing of forkd but its package.
set -euxo pipefail

apt-get update -qq
forkd &
daemon=$!
until forkctl status; do
  kill -0 "$daemon"
  sleep 1
done
forkctl doctor
forkctl build base
forkctl run base -- true
[[ $(forkctl run base -- python3 -c 'print(6*7)') == 42 ]]
kill "$daemon"
wait "$daemon"
