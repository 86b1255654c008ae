// QEMU's microvm machine. Memory is a file, which the first VM maps shared and its clones privately, so the migration
// stream holds only the devices.
#include <fcntl.h>
#include <sys/socket.h>

#include "base/file.h"
#include "base/packet_socket.h"
#include "base/temp_folder.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "bench/compare/peer_process.h"
#include "pool/kernel_arguments.h"

namespace forkd::bench {
namespace {

constexpr const char* qemu_program = "qemu-system-x86_64";

std::string as_option_value(std::string path) {
  for (size_t at = 0; (at = path.find(',', at)) != std::string::npos; at += 2) path.insert(at, ",");
  return path;
}

// One QEMU and its monitor, ready to migrate through `state`.
class QemuProcess {
 public:
  QemuProcess(const Argv& arguments, const Fd& state) : process_(arguments, monitor_.second.get()) {
    monitor_.second.reset();
    ask(R"({"execute":"qmp_capabilities"})");
    ask(R"({"execute":"migrate-set-capabilities","arguments":{"capabilities":[)"
        R"({"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]}})");
    const int file = state.get();
    ask(R"({"execute":"getfd","arguments":{"fdname":"state"}})", return_mark, {&file, 1});
  }

  PeerProcess& process() { return process_; }
  void save() { ask(R"({"execute":"migrate","arguments":{"uri":"fd:state"}})", R"("completed")"); }
  // Unless it was started with -S, the guest runs by the time this returns.
  void load() { ask(R"({"execute":"migrate-incoming","arguments":{"uri":"fd:state"}})", R"("completed")"); }
  void resume() { ask(R"({"execute":"cont"})", R"("RESUME")"); }

 private:
  static constexpr std::string_view return_mark = R"("return")";

  void ask(std::string_view command, std::string_view mark = return_mark, std::span<const int> descriptors = {}) {
    send_packet(monitor_.first.get(), command, Wait::yes, descriptors);
    for (std::string heard; heard.find(mark) == std::string::npos;) {
      heard += process_.read_some(monitor_.first.get(), "its monitor's answer");
      if (heard.find(R"("error")") != std::string::npos || heard.find(R"("failed")") != std::string::npos) {
        process_.give_up(printable(heard));
      }
    }
  }

  std::pair<Fd, Fd> monitor_ = make_stream_pair();
  PeerProcess process_;
};

class QemuClone final : public Clone {
 public:
  QemuClone(Argv arguments, const std::string& state, HeadStart head_start)
      : arguments_(std::move(arguments)), state_(open_file(state, O_RDONLY)), head_start_(head_start) {
    arguments_.insert(arguments_.end(), {"-incoming", "defer"});
    if (head_start == HeadStart::restore) arguments_.emplace_back("-S");
    if (head_start != HeadStart::none) qemu_ = std::make_unique<QemuProcess>(arguments_, state_);
    if (head_start == HeadStart::restore) qemu_->load();
  }

  void start(const Argv& first_command) override {
    if (!qemu_) qemu_ = std::make_unique<QemuProcess>(arguments_, state_);
    head_start_ == HeadStart::restore ? qemu_->resume() : qemu_->load();
    // Any earlier, and the serial port's saved state would replace it.
    run(first_command);
  }
  void run(const Argv& argv) override { qemu_->process().run(argv); }
  pid_t pid() const override { return qemu_->process().pid(); }

 private:
  Argv arguments_;
  Fd state_;
  HeadStart head_start_;
  std::unique_ptr<QemuProcess> qemu_;
};

class Qemu final : public Contender {
 public:
  explicit Qemu(const GuestFiles& guest) : guest_(guest) {
    if (guest.is_linux()) std::filesystem::copy_file(guest.disk, folder_ / "disk");

    QemuProcess first(machine_arguments("on"), open_file(folder_ / "state", O_WRONLY | O_CREAT));
    first.process().boot(guest);
    first.save();
  }

  std::string version() const override { return version_of(qemu_program); }
  std::unique_ptr<Clone> prepare(HeadStart head_start) override {
    return std::make_unique<QemuClone>(machine_arguments("off"), folder_ / "state", head_start);
  }

 private:
  Argv machine_arguments(std::string_view share_memory) const {
    // No device that the guest can do without. Linux finds its disk through ACPI.
    Argv arguments{qemu_program, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-enable-kvm"};
    const auto add = [&](const char* option, std::string value) {
      arguments.insert(arguments.end(), {option, std::move(value)});
    };
    add("-M", cat("microvm,memory-backend=ram,pit=off,pic=off,rtc=off,x-option-roms=off,auto-kernel-cmdline=off,acpi=",
                  guest_.is_linux() ? "on" : "off"));
    add("-bios", "qboot.rom");
    add("-cpu", "host");
    add("-m", cat(guest_.memory_bytes / mib));
    add("-object", cat("memory-backend-file,id=ram,size=", guest_.memory_bytes, ",share=", share_memory,
                       ",mem-path=", as_option_value(folder_ / "memory")));
    add("-serial", "stdio");
    add("-chardev", "socket,id=monitor,fd=3");
    add("-mon", "chardev=monitor,mode=control");
    add("-kernel", guest_.kernel);
    if (!guest_.is_linux()) return arguments;
    add("-initrd", guest_.peer_initramfs);
    add("-append", std::string(pool::base_kernel_arguments));
    add("-drive", cat("if=none,id=root,format=raw,file=", as_option_value(folder_ / "disk")));
    add("-device", "virtio-blk-device,drive=root");
    return arguments;
  }

  GuestFiles guest_;
  TempFolder folder_;
};

}  // namespace

std::unique_ptr<Contender> make_qemu(const GuestFiles& guest) {
  return std::make_unique<Qemu>(guest);
}

}  // namespace forkd::bench
