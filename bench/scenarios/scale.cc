#include <fcntl.h>

#include <csignal>
#include <map>

#include "base/file.h"
#include "base/folders.h"
#include "base/units.h"
#include "bench/benchmarks.h"
#include "bench/load.h"
#include "bench/own_daemon.h"
#include "bench/probe_client.h"
#include "client/audit.h"
#include "client/volumes.h"
#include "files/tree_writer.h"
#include "snapshot/image/source.h"
#include "tools/builder/builder.h"

namespace forkd::bench {
namespace {

constexpr size_t call_runs = 31, job_runs = 5;
constexpr size_t pages_per_tenant = 32, files_per_tenant = 50, tenants_per_port = 4;
constexpr uint64_t small_volume_bytes = 16 * mib;

class Timings {
 public:
  template <typename Work>
  void time(const std::string& name, const Work& work) {
    const Stopwatch watch;
    work();
    samples_[name].push_back(watch.microseconds());
  }

  std::map<std::string, double> medians() const {
    std::map<std::string, double> medians;
    for (const auto& [name, samples] : samples_) medians[name] = percentile(samples, 50);
    return medians;
  }

 private:
  std::map<std::string, Samples> samples_;
};

proto::SandboxOptions with_network() {
  proto::SandboxOptions options;
  options.add_allow("example.com:443");
  return options;
}

// Returns the last tenant's key.
std::string add_tenants(const OwnDaemon& daemon, size_t count) {
  client::Client admin = daemon.connect();
  std::string key;
  for (size_t number = 0; number < count; ++number) {
    key = admin.create_key(cat("tenant-", number)).secret();
    client::Client tenant = daemon.connect();
    tenant.authenticate(key);
    const std::string id = tenant.create("probe", with_network()).id();
    if (number % tenants_per_port == 0) tenant.publish_port(id, 80);
    tenant.commit(id, "own");
    client::create_volume(tenant.connection(), "own", small_volume_bytes);
  }
  return key;
}

// One tenant's calls, which should cost the same whatever the others hold.
void time_calls(const OwnDaemon& daemon, const std::string& key, Timings& timings) {
  client::Client admin = daemon.connect(), tenant = daemon.connect();
  for (size_t run = 0; run < call_runs; ++run) {
    std::string id;
    await_refills(admin, 1, 0);
    timings.time("call_authenticate", [&] { tenant.authenticate(key); });
    timings.time("call_create", [&] { id = tenant.create("probe", with_network()).id(); });
    timings.time("call_exec", [&] { run_or_throw(tenant, id, {"ping"}); });
    timings.time("call_list_own", [&] { tenant.list_sandboxes(); });
    timings.time("call_publish_port", [&] { tenant.publish_port(id, 80); });
    timings.time("call_commit", [&] { tenant.commit(id, "brief"); });
    timings.time("call_pause", [&] { tenant.pause(id); });
    timings.time("call_resume", [&] { tenant.resume(id); });
    timings.time("call_remove", [&] { tenant.remove(id); });
    timings.time("call_remove_snapshot", [&] { tenant.remove_snapshot("brief"); });
    timings.time("call_create_volume",
                 [&] { client::create_volume(tenant.connection(), cat("more-", run), small_volume_bytes); });
  }
}

// An administrator's jobs, which are as large as the host.
void time_jobs(const OwnDaemon& daemon, size_t size, Timings& timings) {
  client::Client admin = daemon.connect();
  proto::CreateRequest create;
  create.set_snapshot("probe");
  create.set_count(size / 2);
  for (size_t run = 0; run < job_runs; ++run) {
    timings.time("job_list_sandboxes", [&] { admin.list_sandboxes(); });
    timings.time("job_list_snapshots", [&] { admin.list_snapshots(); });
    timings.time("job_list_volumes", [&] { client::list_volumes(admin.connection()); });
    timings.time("job_metrics", [&] { admin.metrics(); });
    timings.time("job_audit", [&] { client::read_audit_log(admin.connection(), {}, [](const std::string&) {}); });
    timings.time("job_collect_garbage", [&] { admin.collect_garbage(); });

    std::vector<proto::Sandbox> made;
    timings.time("job_create_many", [&] { made = admin.create_many(create); });
    run_or_throw(admin, made[0].id(), probe_command("write", 0, size * pages_per_tenant, run + 1));
    timings.time("job_commit", [&] { admin.commit(made[0].id(), "large"); });
    timings.time("job_verify", [&] { admin.verify_snapshot("large"); });
    for (const proto::Sandbox& sandbox : made) admin.remove(sandbox.id());
    admin.remove_snapshot("large");
  }
}

// All in one folder, which is the worst for whatever looks up names.
void time_files(size_t count, Timings& timings) {
  const TempFolder work;
  make_folders(work / "tree");
  for (size_t number = 0; number < count; ++number) {
    const Fd file = open_file(work / cat("tree/file-", number), O_WRONLY | O_CREAT);
    write_all(file.get(), bytes_of("contents"), "a file to copy");
  }
  for (size_t run = 0; run < job_runs; ++run) {
    timings.time("job_import_image", [&] {
      image::TreeWriter tree(4 * gib);
      image::import_source(work / "tree", tree);
      std::move(tree).finish();
    });
    timings.time("job_copy_tree", [&] {
      files::TreeWriter copy(work / cat("copy-", run), "tree", files::TreeWriter::Sender::untrusted);
      files::ItemSender sender(64 * kib, [&](const proto::FileItems& items) {
        for (const proto::FileItem& item : items.items()) copy.take(item);
      });
      files::read_tree(work / "tree", files::Follow::no, sender);
      sender.end();
      copy.finish();
    });
  }
}

std::map<std::string, double> time_host(size_t size) {
  Timings timings;
  time_files(size * files_per_tenant, timings);

  OwnDaemon daemon;
  const std::vector<std::string> flags = {"--config", daemon.write_config("default_quota.disk = '100G'\n")};
  daemon.start(flags);
  {
    client::Client admin = daemon.connect();
    builder::build_probe(admin, "probe");
    admin.set_pool("probe", 0, 0);
  }
  time_calls(daemon, add_tenants(daemon, size), timings);
  time_jobs(daemon, size, timings);
  for (size_t run = 0; run < job_runs; ++run) {
    daemon.stop(SIGUSR2);
    timings.time("job_restart", [&] { daemon.start(flags); });
  }
  if (daemon.connect().list_sandboxes().size() != size) fail(ErrorCode::internal, "a restart lost sandboxes");
  return timings.medians();
}

}  // namespace

void measure_scale(size_t size, Report& report) {
  const auto usual = time_host(size), tenfold = time_host(10 * size);
  for (const auto& [name, microseconds] : usual) {
    report.add(name + "_us", microseconds);
    report.add(name + "_tenfold_us", tenfold.at(name));
    report.add(name + "_growth", tenfold.at(name) / microseconds);
  }
}

}  // namespace forkd::bench
