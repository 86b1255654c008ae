#include <catch2/catch.hpp>

#include "client/files.h"
#include "tests/linux/fixture.h"

namespace forkd::test {
namespace {

// Prints each of the lines on its input that works.
constexpr const char* try_each =
    R"(while read -r line; do (eval "$line") </dev/null >/dev/null 2>&1 && echo "$line"; done; :)";

constexpr std::string_view ways_around = R"(cat /etc/shadow
cat /usr/share/base-files/motd
umount /etc/shadow
umount -l /usr/share/base-files
mount -o remount,rw /
mount -o remount,bind,rw /
mount --bind / /mnt
unshare -m true
unshare -U true
nsenter -t 1 -m true
cat /proc/1/root/etc/shadow
ls /proc/1/fd/0/
head -c 1 /dev/vda
mknod /work/disk b 254 0
echo '|/work/x' >/proc/sys/kernel/core_pattern
echo /work/x >/proc/sys/kernel/modprobe
echo 9 >/proc/sys/user/max_user_namespaces
echo u >/proc/sysrq-trigger
mkdir /sys/fs/cgroup/x
ln /etc/shadow /work/shadow
perl -e '($t, $d) = qw(user x); syscall(249, $t, $d, $d, 0); exit $!{ENOSYS}'
)";

constexpr std::string_view writes_outside = R"(touch /new
echo x >>/usr/bin/env
chmod 777 /etc/passwd
rm /etc/passwd
touch /tmp/new
touch /dev/shm/new
touch /run/new
echo x >>/etc/hosts
mv /work /moved
ln /etc/passwd /work/passwd
)";

proto::SandboxOptions hiding() {
  proto::SandboxOptions options;
  options.add_hide("/etc/shadow");
  options.add_hide("/usr/share/base-files/");
  return options;
}

TEST_CASE("root writes only to the writable paths, and cannot read hidden ones", "[boundary]") {
  proto::SandboxOptions options = hiding();
  options.add_writable("/work");
  options.add_writable("/var/run/lock");
  const Guest guest(api().create(base_golden(), options));
  CHECK(guest.shell(try_each, cat(ways_around, writes_outside)).empty());
  CHECK(guest.shell("cd /work; echo a >f; chown nobody f; echo b >/run/lock/f; echo >/dev/null; cat f /run/lock/f\n"
                    "setpriv --reuid 65534 id -u; script -qc tty /dev/null | cut -c-9") == "a\nb\n65534\n/dev/pts/");

  client::Client client = api();
  client::Files files(client.connection(), guest.id());
  files.write("/work/in", "in");
  CHECK_THROWS_WITH(files.write("/in", "in"), Catch::Contains("Read-only"));
  CHECK_THROWS(files.read("/etc/shadow"));

  CHECK(guest.branch().shell(try_each, "touch /new\ncat /etc/shadow\ntouch /work/new\n") == "touch /work/new");
  const Commit commit(guest);
  CHECK(Guest(commit.name()).shell("touch /new; unshare -U true && test -s /etc/shadow && echo free") == "free");
}

TEST_CASE("hidden paths hold by themselves, and one that is missing is refused", "[boundary]") {
  proto::SandboxOptions options = hiding();
  const Guest guest(api().create(base_golden(), options));
  // Otherwise a way around could fail for want of its program.
  guest.shell("which mount umount unshare nsenter mknod perl");
  CHECK(guest.shell(try_each, cat("mkdir /work\n", ways_around)) == "mkdir /work");
  options.add_hide("/etc/shaddow");
  CHECK_THROWS_WITH(api().create(base_golden(), options), Catch::Contains("cannot hide /etc/shaddow"));
}

TEST_CASE("no service of the snapshot, hard link or branch leads to a hidden path", "[boundary]") {
  const std::string as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups ";
  const Guest golden(base_golden());
  const std::string service = golden.shell(
      "mkdir -p /srv/a/b; echo x >/srv/a/b/f; mkdir /run/a; echo x >/run/a/key; ln /run/a/key /run/link; " + as_nobody +
      "sleep 999 >/dev/null 2>&1 & echo $!");
  const std::string through_service = cat(as_nobody, "cat /proc/", service, "/root/srv/a/b/f\n");
  REQUIRE(eventually([&] { return !golden.shell(try_each, through_service).empty(); }));
  const Commit commit(golden);

  proto::SandboxOptions options;
  options.add_hide("/srv/a/b");
  options.add_hide("/run/a/key");
  const Guest guest(api().create(commit.name(), options));
  CHECK(guest.shell(try_each, through_service + "cat /run/link\n").empty());
  guest.shell("mv /srv/a /moved; mkdir -p /srv/a/b");
  CHECK(guest.branch().shell(try_each, "cat /moved/b/f\n").empty());
}

TEST_CASE("a guest meets its disk quota as ENOSPC, and gets back what it deletes", "[boundary]") {
  proto::SandboxOptions options;
  options.set_disk_quota_bytes(4 * mib);
  const Guest guest(api().create(base_golden(), options));
  const std::string fill = "head -c 8M /dev/zero 2>&1 >/big | grep -c 'No space' || :; du -m /big | cut -f1; rm /big";
  CHECK(guest.shell("mount -o remount,resuid=0 /; " + fill) == "1\n4");
  CHECK(guest.shell(fill) == "1\n4");
  CHECK(guest.branch().shell(fill) == "1\n4");
  const Commit commit(guest);
  CHECK(Guest(commit.name()).shell(fill) == "0\n8");
}

}  // namespace
}  // namespace forkd::test
