#!/bin/bash
# What the README tells a new user to type, in a fresh clone.
set -euxo pipefail

tools/quickstart | tee ~/quickstart.log
[[ $(grep -cE 'running +claim' ~/quickstart.log) == 3 ]]
mapfile -t advice < <(sed -n '/^== Done/,$s/^    //p' ~/quickstart.log)
eval "${advice[0]}"
eval "${advice[1]}"
daemon=$!
until forkctl status; do
  kill -0 "$daemon"
  sleep 1
done
for line in "${advice[@]:2}"; do eval "$line"; done
[[ $(eval "$(grep -m 1 '^forkctl run' README.md)") == 42 ]]
kill "$daemon"
wait "$daemon"
