#include "tests/forkctl/forkctl_process.h"

#include <unistd.h>

#include "base/file.h"
#include "base/install_paths.h"
#include "base/text.h"

namespace forkd::test {

Child start_forkctl(const std::string& socket, std::vector<std::string> arguments, int in, int out, int err) {
  arguments.insert(arguments.begin(), sibling_program("forkctl"));
  return {arguments,
          {.descriptors = {{in, STDIN_FILENO}, {out, STDOUT_FILENO}, {err, STDERR_FILENO}},
           .environment = {"FORKD_SOCKET=" + socket, "INHERITED=yes"}}};
}

ForkctlResult run_forkctl(const std::string& socket, const std::vector<std::string>& arguments,
                          std::string_view input) {
  const Fd in = make_memory_file("in");
  const Fd out = make_memory_file("out");
  const Fd err = make_memory_file("err");
  write_at(in.get(), bytes_of(input), 0, "input");
  const int status = start_forkctl(socket, arguments, in.get(), out.get(), err.get()).wait();
  return {status, read_file(cat("/proc/self/fd/", out.get())), read_file(cat("/proc/self/fd/", err.get()))};
}

}  // namespace forkd::test
