// A plugin for QEMU 7.2 that keeps it from delivering an injected interrupt twice.
//
// Its VMRUN delivers the interrupt, but leaves the vector noted as a pending exception. If the processor's loop is left
// before the guest's next exit, the guest gets the interrupt again, even while it has interrupts off. A machine that
// counts instructions leaves that loop for each timer, and would soon deadlock a guest. So the first block of code
// after each VMRUN is started anew, by the function of QEMU's that forgets a pending exception.
#include <cstddef>
#include <cstdint>
#include <string_view>

// Debian has no header for these. All but the last two are QEMU's interface for plugins.
extern "C" {
struct Block;
struct Instruction;
struct Processor;
using OnExecution = void (*)(unsigned processor, void* data);

void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*callback)(uint64_t plugin, Block* block));
void qemu_plugin_register_vcpu_tb_exec_cb(Block* block, OnExecution callback, int flags, void* data);
void qemu_plugin_register_vcpu_insn_exec_cb(Instruction* instruction, OnExecution callback, int flags, void* data);
size_t qemu_plugin_tb_n_insns(const Block* block);
Instruction* qemu_plugin_tb_get_insn(const Block* block, size_t index);
const char* qemu_plugin_insn_data(const Instruction* instruction);
size_t qemu_plugin_insn_size(const Instruction* instruction);
Processor* qemu_get_cpu(int index);
[[noreturn]] void cpu_loop_exit_noexc(Processor* processor);
}

namespace {

constexpr std::string_view vmrun = "\x0f\x01\xd8";

// The emulated host has one processor.
bool follows_vmrun = false;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void on_vmrun(unsigned /*processor*/, void* /*data*/) {
  follows_vmrun = true;
}

void on_block(unsigned processor, void* /*data*/) {
  if (!follows_vmrun) return;
  follows_vmrun = false;
  cpu_loop_exit_noexc(qemu_get_cpu(static_cast<int>(processor)));
}

void on_translation(uint64_t /*plugin*/, Block* block) {
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_block, 0, nullptr);
  // VMRUN ends its block.
  Instruction* last = qemu_plugin_tb_get_insn(block, qemu_plugin_tb_n_insns(block) - 1);
  if (std::string_view(qemu_plugin_insn_data(last), qemu_plugin_insn_size(last)) == vmrun) {
    qemu_plugin_register_vcpu_insn_exec_cb(last, on_vmrun, 0, nullptr);
  }
}

}  // namespace

extern "C" const int qemu_plugin_version = 1;

extern "C" int qemu_plugin_install(uint64_t plugin, const void* /*info*/, int /*argc*/, char** /*argv*/) {
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
  return 0;
}
