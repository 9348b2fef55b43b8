#include "run/job.hpp"

#include <fmt/format.h>
#include <sys/resource.h>

#include <lockstep/error.hpp>

#include "health/examination.hpp"
#include "run/attempt.hpp"
#include "run/guard.hpp"

namespace lockstep::cli {
namespace {

// For each rank: a socket of the store, both ends of two pipes, and a log.
void make_room_for_files(int ranks) {
  const rlim_t needed = 6 * static_cast<rlim_t>(ranks) + 64;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  limit.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &limit) == 0) return;
  throw Error(
      ErrorCode::invalid_setting,
      fmt::format("{} ranks need {} open files, but the limit is {}. Raise it with ulimit -n.",
                  ranks, needed, limit.rlim_max));
}

// A wrong setting is for the ranks to report, since their program may never read it.
DeviceList devices_if_any(const std::string& backend = "") {
  try {
    return list_devices(backend);
  } catch (const Error& error) {
    return {"", {}, error.what(), {}};
  }
}

class Job {
 public:
  Job(const RunOptions& options, Signals& signals) : options_(options), signals_(signals) {}

  int run() {
    for (int number = 0;; ++number) {
      Baseline baseline{devices_if_any(), read_host()};
      const std::vector<RankPlace> places = place_ranks(baseline.devices);
      if (std::ssize(places) < options_.least_ranks) {
        say(fmt::format("the job needs {} devices, and has {}", options_.least_ranks,
                        places.size()));
        return 1;
      }
      if (number > 0)
        say(fmt::format("restart {} of {}, on {} rank{}", number, options_.max_restarts,
                        places.size(), places.size() > 1 ? "s" : ""));
      const AttemptResult result = run_attempt(options_, places, number, signals_);
      if (result.status == 0 || result.status == kStoppedStatus || result.was_told_to_stop)
        return result.status;

      if (!result.backend.empty() &&
          result.backend != baseline.devices.backend) {  // The program has chosen its own.
        baseline.devices = devices_if_any(result.backend);
        used_.clear();
        for (const DeviceRecord& device : baseline.devices.devices) {
          if (device.index < std::ssize(places)) used_.insert(device.identity);
        }
      }
      const bool is_hardware = blames_hardware(baseline);
      if (options_.restart == RunOptions::Restart::never ||
          (options_.restart == RunOptions::Restart::hardware && !is_hardware))
        return result.status;
      if (number == options_.max_restarts) say(fmt::format("giving up after {} restarts", number));
      if (number == options_.max_restarts || has_been_told_to_stop()) return result.status;
    }
  }

 private:
  std::vector<RankPlace> place_ranks(const DeviceList& list) {
    std::vector<DeviceRecord> usable = list.devices;
    const bool chooses = options_.is_elastic && !list.chosen &&
                         ((!usable.empty() && usable.front().is_accelerator) || !lost_.empty());
    if (chooses)
      std::erase_if(usable, [&](const DeviceRecord& device) {
        return device.is_lost == true || lost_.contains(device.identity);
      });
    if (list.chosen)
      std::erase_if(usable,
                    [&](const DeviceRecord& device) { return device.index != list.chosen; });

    std::vector<RankPlace> places(
        chooses ? std::min<std::size_t>(options_.most_ranks, usable.size()) : options_.most_ranks);
    used_.clear();
    for (std::size_t rank = 0; rank < places.size(); ++rank) {
      const DeviceRecord* device = usable.empty() ? nullptr : &usable[rank % usable.size()];
      if (device != nullptr) used_.insert(device->identity);
      if (device != nullptr && chooses) places[rank].device = device->index;
      if (options_.numa_node) {
        places[rank].binding.emplace(*options_.numa_node);
      } else if (options_.binds && device != nullptr && device->numa_node) {
        bind_if_possible(places[rank], *device->numa_node);
      }
    }
    return places;
  }

  static void bind_if_possible(RankPlace& place, int node) {
    try {
      place.binding.emplace(node);
    } catch (const Error& error) {
      say(fmt::format("warning: {}", error.what()));
    }
  }

  bool blames_hardware(const Baseline& baseline) {
    const Findings findings = examine(baseline, used_, options_.health_check);
    end_descendants();
    std::string report = has_fault(findings) ? "the health check has found a hardware fault"
                                             : "the health check has found no hardware fault";
    for (const Finding& finding : findings) {
      if (finding.status == Finding::Status::fault || finding.status == Finding::Status::note)
        report.append("\n  ").append(describe(finding));
      if (finding.status == Finding::Status::fault && !finding.device.empty())
        lost_.insert(finding.device);
    }
    say(report);
    return has_fault(findings);
  }

  // By a signal that has come while no rank was there to get it.
  bool has_been_told_to_stop() {
    for (int number = 0; (number = signals_.next(Signals::Clock::now())) > 0;) {
      if (number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT ||
          number == SIGUSR1 || number == kOrphaned)
        return true;
    }
    return false;
  }

  const RunOptions& options_;
  Signals& signals_;
  std::set<std::string> used_;  // The identities of this attempt's devices.
  std::set<std::string> lost_;
};

}  // namespace

int run(const RunOptions& options) {
  make_room_for_files(options.most_ranks);
  if (std::error_code failure;
      !options.log_dir.empty() &&
      (std::filesystem::create_directories(options.log_dir, failure), failure))
    throw Error(ErrorCode::invalid_setting,
                fmt::format("cannot make {}: {}", options.log_dir.string(), failure.message()));
  return run_guarded([&](Signals& signals) { return Job(options, signals).run(); });
}

}  // namespace lockstep::cli
