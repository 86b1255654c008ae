#!/bin/bash
# On the emulated host: starts the systemd of ROOT as a container's, runs COMMAND there and exits with its status.
#
# usage: boot_systemd.sh ROOT COMMAND
set -euo pipefail
root=$1 command=$2

if [[ $(</proc/sys/kernel/hostname) != emulated-host ]]; then
  echo "This changes its host's cgroups and devices, so it runs only on the emulated host." >&2
  exit 2
fi

if (($$ != 1)); then
  echo '+cpu +memory +pids +io' >/sys/fs/cgroup/cgroup.subtree_control
  mkdir /sys/fs/cgroup/container
  : >"$root/output"
  unshare --mount --pid --fork "$0" "$@" &
  tail --follow --lines +1 --pid $! "$root/output"
  wait $!
  exit
fi

echo 0 >/sys/fs/cgroup/container/cgroup.procs
mount --bind "$root" "$root"
cd "$root"
mount --rbind /dev dev
mount -t proc proc proc
mount -t sysfs sysfs sys
mkdir -p var/lib/forkd
mount -t tmpfs -o mode=700 state var/lib/forkd
cat >etc/systemd/system/check.service <<END
[Unit]
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
ExecStart=$command
StandardOutput=append:/output
END
pivot_root . mnt
umount -l /mnt
exec unshare --cgroup env -i container=test /lib/systemd/systemd --unit=check.service
