#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <map>
#include <sstream>

#include "base/file.h"
#include "base/proc_fields.h"
#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/probe_client.h"
#include "tools/builder/builder.h"

namespace forkd::bench {
namespace {

using namespace std::chrono_literals;

constexpr size_t crowd = 500;

// In nanoseconds, by the path of each thread of the daemon and of its children, which are its zygotes.
std::map<std::string, double> cpu_times_of_threads(pid_t daemon) {
  std::map<std::string, double> times;
  for (const auto& process : std::filesystem::directory_iterator("/proc")) {
    std::string status;
    std::getline(std::ifstream(process.path() / "status"), status, '\0');
    const auto is_daemon = [&](const char* field) { return std::cmp_equal(proc_field(status, field), daemon); };
    if (!is_daemon("Tgid") && !is_daemon("PPid")) continue;
    for (const auto& thread : std::filesystem::directory_iterator(process.path() / "task")) {
      times[thread.path()] = std::stod(read_file(thread.path() / "schedstat"));
    }
  }
  return times;
}

// In nanoseconds, of all CPUs and all processes.
double busy_time_of_host() {
  std::istringstream fields(read_file("/proc/stat").substr(sizeof "cpu"));
  double user = 0, nice = 0, system = 0, idle = 0, waiting = 0, interrupts = 0, soft_interrupts = 0;
  fields >> user >> nice >> system >> idle >> waiting >> interrupts >> soft_interrupts;
  return (user + nice + system + interrupts + soft_interrupts) * std::nano::den /
         static_cast<double>(::sysconf(_SC_CLK_TCK));
}

// Returns how many sandboxes the clients have been through.
size_t churn(const OwnDaemon& daemon, std::chrono::seconds duration) {
  constexpr size_t clients = 32, commands = 4;
  const auto end = std::chrono::steady_clock::now() + duration;
  std::atomic<size_t> count = 0;
  std::vector<std::future<void>> running;
  while (running.size() < clients) {
    running.push_back(std::async(std::launch::async, [&] {
      for (client::Client client = daemon.connect(); std::chrono::steady_clock::now() < end; ++count) {
        const std::string id = client.create("probe").id();
        for (size_t command = 0; command < commands; ++command) run_or_throw(client, id, {"ping"});
        client.remove(id);
      }
    }));
  }
  for (auto& each : running) each.get();
  return count;
}

// Does `step` again and again while `disturbance` runs, and returns what each step gave.
Samples sample_during(const std::function<void()>& disturbance, const std::function<double()>& step) {
  std::future<void> disturbing = std::async(std::launch::async, disturbance);
  Samples samples;
  do {
    samples.push_back(step());
  } while (disturbing.wait_for(2ms) != std::future_status::ready);
  disturbing.get();
  return samples;
}

void report_waits(const std::string& name, const Samples& microseconds, Report& report) {
  report.add(name + "_us", microseconds);
  report.add(name + "_longest_us", std::ranges::max(microseconds));
}

client::Client connect_as(const OwnDaemon& daemon, const std::string& key) {
  client::Client client = daemon.connect();
  client.authenticate(key);
  return client;
}

// It reads each part and drops it, so that the clients take little of the CPUs that the daemon needs.
void read_list(client::Client client) {
  proto::Request request;
  request.mutable_list_sandboxes();
  const uint64_t call = client.connection().start(request);
  size_t count = 0;
  for (proto::Reply part; !part.last(); count += part.sandboxes().sandboxes_size()) {
    part = client.connection().receive(call);
    client::throw_if_error(part);
  }
  if (count != crowd) fail(ErrorCode::internal, "a list has ", count, " sandboxes, and not ", crowd);
}

void time_command_beside_lists(const OwnDaemon& daemon, const std::string& key, client::Client& neighbour,
                               Report& report) {
  const std::string id = neighbour.create("probe").id();
  const auto command = [&] {
    const Stopwatch watch;
    run_or_throw(neighbour, id, {"ping"});
    return watch.microseconds();
  };
  const auto peak_mib = [&] {
    return static_cast<double>(proc_field(read_file(cat("/proc/", daemon.pid(), "/status")), "VmHWM")) / kib;
  };
  write_file(cat("/proc/", daemon.pid(), "/clear_refs"), "5");
  const double peak_before = peak_mib();
  for (const size_t lists : {1, 8}) {
    const auto list_at_once = [&] {
      std::vector<std::future<void>> readers;
      while (readers.size() < lists)
        readers.push_back(std::async(std::launch::async, read_list, connect_as(daemon, key)));
      for (auto& reader : readers) reader.get();
    };
    report_waits(cat("command_beside_", lists, "_lists"), sample_during(list_at_once, command), report);
  }
  report.add("lists_memory_mib", peak_mib() - peak_before);
  neighbour.remove(id);
}

void time_claim_beside_removals(const OwnDaemon& daemon, const std::string& key, client::Client& neighbour,
                                Report& report) {
  constexpr uint32_t parked = 200;
  client::Client admin = daemon.connect(), owner = connect_as(daemon, key);
  std::vector<proto::Request> removals;
  for (const proto::Sandbox& sandbox : owner.list_sandboxes())
    removals.emplace_back().mutable_remove()->set_id(sandbox.id());
  admin.set_pool("probe", parked);
  await_refills(admin, 1, parked);

  const auto remove_all = [&] {
    const Stopwatch watch;
    call_at_once(owner, removals);
    report.add("removals_us", watch.microseconds());
    // Their processes take longer to end.
    std::this_thread::sleep_for(500ms);
  };
  Pace pace(10ms);
  const auto claim = [&] {
    pace.wait();
    const Stopwatch watch;
    const proto::Sandbox sandbox = neighbour.create("probe");
    const double took = watch.microseconds();
    if (sandbox.tier() != proto::Sandbox::CLAIM) fail(ErrorCode::internal, "the pool has run dry");
    return took;
  };
  report_waits("claim_beside_removals", sample_during(remove_all, claim), report);
}

}  // namespace

void measure_thread_shares(size_t threads, Report& report) {
  OwnDaemon daemon;
  daemon.start({"--threads", cat(threads)});
  client::Client admin = daemon.connect();
  builder::build_probe(admin, "probe");
  churn(daemon, 1s);

  const auto before = cpu_times_of_threads(daemon.pid());
  const double busy_before = busy_time_of_host();
  const auto sandboxes = static_cast<double>(churn(daemon, 10s));
  const double busy = busy_time_of_host() - busy_before;
  double busiest = 0, all = 0;
  for (const auto& [thread, time] : cpu_times_of_threads(daemon.pid())) {
    const double spent = time - (before.contains(thread) ? before.at(thread) : 0);
    busiest = std::max(busiest, spent);
    all += spent;
  }
  report.add("threads", static_cast<double>(threads));
  report.add("churn_cpu_per_sandbox_us", busy / sandboxes / std::milli::den);
  report.add("churn_daemon_percent", 100 * all / busy);
  report.add("churn_busiest_thread_percent", 100 * busiest / busy);
}

void measure_neighbours(Report& report) {
  constexpr size_t labels = 1000;
  OwnDaemon daemon;
  client::Client admin = start_with_probe(daemon);
  const std::string key = admin.create_key("crowd").secret();
  proto::SandboxOptions options;
  while (options.labels().size() < labels)
    (*options.mutable_labels())[cat("label-", options.labels().size())] = "value";
  client::Client owner = connect_as(daemon, key);
  for (size_t count = 0; count < crowd; ++count) owner.create("probe", options);

  client::Client neighbour = connect_as(daemon, admin.create_key("neighbour").secret());
  time_command_beside_lists(daemon, key, neighbour, report);
  time_claim_beside_removals(daemon, key, neighbour, report);
}

}  // namespace forkd::bench
