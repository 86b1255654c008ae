#pragma once

// What the Linux checks run in a guest.
namespace forkd::forkctl::self_test {

// Runs its arguments outside the cgroup that is frozen for a snapshot. A frozen process has its registers in memory
// and no timer armed, so it would not notice if the VMM lost either.
constexpr const char* unfrozen_script = R"(
exec nsenter --cgroup=/proc/1/ns/cgroup unshare --mount sh -ec '
  mkdir -p /run/self-test-cgroup
  mount -t cgroup2 cgroup2 /run/self-test-cgroup
  echo 0 >/run/self-test-cgroup/cgroup.procs
  exec "$@"' sh "$@")";

// Leaves a sleeper on each of $1 CPUs. It reports on the console once it has woken twice under a new host name.
constexpr const char* sleepers_script = R"(
cpu=0
while [ "$cpu" -lt "$1" ]; do
  taskset -c "$cpu" sh -ec '
    read -r old </proc/sys/kernel/hostname
    : >"/dev/shm/self-test-sleeper-$0"
    while sleep 0.5; do
      read -r name </proc/sys/kernel/hostname
      [ "$name" != "$old" ] || continue
      sleep 0.5
      echo "$name: cpu $0 woke" >/dev/console
      old=$name
    done' "$cpu" &
  until [ -e "/dev/shm/self-test-sleeper-$cpu" ]; do kill -0 $!; sleep 0.1; done
  cpu=$((cpu + 1))
done)";

// Leaves a process on each CPU that holds random bytes in the widest vector registers, and spins. Prints their name.
constexpr const char* hold_vectors_script = R"(
import ctypes, mmap, os, struct, time

flags = open("/proc/cpuinfo").read().split()
name, count, width = ("zmm", 32, 64) if "avx512f" in flags else ("ymm", 16, 32) if "avx" in flags else ("xmm", 16, 16)

def moves(opcode, base):  # Unaligned, between each register and its place in the array at `base`.
    code = b""
    for n in range(count):
        high = (n & 8) << 4
        prefix = {"zmm": [0x62, 0xF1 ^ high ^ (n & 16), 0xFE, 0x48], "ymm": [0xC5, 0xFE ^ high],
                  "xmm": [0xF3, 0x40 | high >> 5, 0x0F]}[name]
        code += bytes(prefix + [opcode, 0x80 | (n & 7) << 3 | base]) + struct.pack("<i", n * width)
    return code

load, store, rdi, rsi = 0x6F, 0x7F, 7, 6
# mov byte [rdx], 1; again: pause; cmp byte [rcx], 0; je again
say_loaded_and_spin, ret = bytes.fromhex("c60201 f390 803900 74f9"), b"\xc3"
text = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
text.write(moves(load, rdi) + say_loaded_and_spin + moves(store, rsi) + ret)
address = lambda memory: ctypes.addressof(ctypes.c_char.from_buffer(memory))
hold = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(address(text))

with open("/dev/shm/self-test-release", "w+b", buffering=0) as file:
    file.write(b"\0")
    release = mmap.mmap(file.fileno(), 1)
for cpu in os.sched_getaffinity(0):
    loaded = mmap.mmap(-1, 1)
    if os.fork() == 0:
        os.sched_setaffinity(0, {cpu})
        os.nice(19)
        before, after = bytearray(os.urandom(count * width)), bytearray(count * width)
        hold(address(before), address(after), address(loaded), address(release))
        with open("/dev/shm/self-test-vectors", "a") as verdicts:
            verdicts.write("intact\n" if after == before else "changed\n")
        os._exit(0)
    while not loaded[0]:
        time.sleep(0.05)
print(name))";

// Ends the spinning, and prints how many of the $1 processes have found their registers intact.
constexpr const char* release_vectors_script = R"sh(
: >>/dev/shm/self-test-vectors
printf x 1<>/dev/shm/self-test-release
until [ "$(grep -c . /dev/shm/self-test-vectors)" = "$1" ]; do sleep 0.1; done
grep -c intact /dev/shm/self-test-vectors || :)sh";

}  // namespace forkd::forkctl::self_test
