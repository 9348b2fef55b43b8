// `lockstep trace`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <fstream>
#include <map>
#include <unordered_map>

#include <lockstep/error.hpp>

#include "commands.hpp"

namespace lockstep::cli {
namespace {

using Json = nlohmann::json;

// All times are in microseconds.
class Summary {
 public:
  void add(const Json& event) {
    const int rank = event.value("pid", 0) - 1;
    if (rank < 0) return;
    const std::string name = event.at("name");
    if (event.at("ph") == "M" && name == "threads")
      ranks_[rank].threads = event.at("args").at("count");
    if (event.at("ph") != "X") return;
    const std::string category = event.at("cat");
    const double start = event.at("ts");
    const double length = event.at("dur");
    Rank& own = ranks_[rank];
    own.first = std::min(own.first, start);
    own.last = std::max(own.last, start + length);
    if (category == "instruction") own.computing += length;
    if (category == "device") own.on_streams[event.at("tid")] += length;
    if (category == "wait") own.waiting += length;
    if (category == "phase" || category == "wait") return;
    ++operations_[name].calls;
    operations_[name].time += length;
    if (event.contains("args") && event["args"].contains("meeting"))
      meetings_[std::stoull(event["args"]["meeting"].get<std::string>(), nullptr, 16)].push_back(
          {rank, start, length});
  }

  // A rank waits in a collective until the last one has come.
  void settle() {
    for (const auto& [number, arrivals] : meetings_) {
      const Arrival& last = *std::ranges::max_element(arrivals, {}, &Arrival::start);
      for (const Arrival& each : arrivals)
        ranks_[last.rank].caused += std::min(last.start - each.start, each.length);
    }
  }

  [[nodiscard]] Json report(std::size_t top) const {
    std::vector<std::pair<std::string, Operation>> sorted(operations_.begin(), operations_.end());
    std::ranges::sort(sorted,
                      [](const auto& a, const auto& b) { return a.second.time > b.second.time; });
    double total = 0;
    for (const auto& [name, operation] : sorted) total += operation.time;
    sorted.resize(std::min(top, sorted.size()));
    Json report{{"operations", Json::array()}, {"ranks", Json::array()}, {"awaited_rank", nullptr}};
    for (const auto& [name, operation] : sorted)
      report["operations"].push_back({{"name", name},
                                      {"calls", operation.calls},
                                      {"seconds", operation.time / 1e6},
                                      {"share", total > 0 ? operation.time / total : 0}});
    double most = 0;
    for (const auto& [number, rank] : ranks_) {
      report["ranks"].push_back({{"rank", number},
                                 {"threads", rank.threads},
                                 {"seconds", rank.span() / 1e6},
                                 {"idle", rank.idle()},
                                 {"waited_seconds", rank.waiting / 1e6},
                                 {"awaited_seconds", rank.caused / 1e6}});
      if (rank.caused > most) report["awaited_rank"] = number;
      most = std::max(most, rank.caused);
    }
    return report;
  }

 private:
  struct Operation {
    std::int64_t calls = 0;
    double time = 0;
  };

  struct Rank {
    int threads = 1;
    double first = std::numeric_limits<double>::infinity();
    double last = 0;
    double computing = 0;
    std::map<int, double> on_streams;
    double waiting = 0;
    double caused = 0;

    [[nodiscard]] double span() const { return std::max(last - first, 0.0); }

    // Of its busiest stream if it has any, and else of its threads.
    [[nodiscard]] double idle() const {
      const double busy =
          on_streams.empty()
              ? computing / threads
              : std::ranges::max_element(on_streams, {}, &std::pair<const int, double>::second)
                    ->second;
      return span() > 0 ? std::max(1 - busy / span(), 0.0) : 1;
    }
  };

  struct Arrival {
    int rank;
    double start;
    double length;
  };

  std::map<std::string, Operation> operations_;
  std::map<int, Rank> ranks_;
  std::unordered_map<std::uint64_t, std::vector<Arrival>> meetings_;
};

// An event has a line to itself. A rank that was killed while it wrote may have left a broken one.
Summary read_trace(const std::string& path) {
  std::ifstream file(path);
  if (!file)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("cannot read {}: {}", path, std::generic_category().message(errno)));
  std::string line;
  if (!std::getline(file, line) || line != "[" || !std::getline(file, line) ||
      line.find(R"("name":"lockstep")") == std::string::npos)
    throw Error(ErrorCode::bad_file, fmt::format("{} is no trace as Lockstep writes it", path));
  Summary summary;
  int broken = 0;
  while (std::getline(file, line)) {
    if (line.ends_with(',')) line.pop_back();
    if (line == "]" || line.find(R"("cat":"order")") != std::string::npos) continue;
    try {
      summary.add(Json::parse(line));
    } catch (const std::exception&) {
      ++broken;
    }
  }
  if (broken > 0)
    fmt::print(stderr, "lockstep: warning: {} lines of {} are broken, and left out\n", broken,
               path);
  summary.settle();
  return summary;
}

void print(const Json& report) {
  const auto number = [](const Json& object, const char* key) {
    return object.at(key).get<double>();
  };
  fmt::print("{:>9} {:>6} {:>10} {:>10}  {}\n", "seconds", "share", "calls", "µs a call",
             "operation");
  for (const Json& each : report.at("operations")) {
    const std::string name =
        each.at("name").dump();  // Its control characters stay off the terminal.
    fmt::print("{:9.3f} {:5.1f}% {:10.0f} {:10.1f}  {}\n", number(each, "seconds"),
               100 * number(each, "share"), number(each, "calls"),
               1e6 * number(each, "seconds") / number(each, "calls"),
               name.substr(1, name.size() - 2));
  }
  fmt::print("\nrank  threads   seconds    idle  waited for peers  kept peers waiting\n");
  for (const Json& each : report.at("ranks")) {
    fmt::print("{:4.0f} {:8.0f} {:9.3f} {:6.1f}% {:15.3f} s {:17.3f} s\n", number(each, "rank"),
               number(each, "threads"), number(each, "seconds"), 100 * number(each, "idle"),
               number(each, "waited_seconds"), number(each, "awaited_seconds"));
  }
  if (!report.at("awaited_rank").is_null())
    fmt::print("\nThe others waited most for rank {}.\n", report.at("awaited_rank").get<int>());
}

}  // namespace

void add_trace_command(CLI::App& app) {
  struct Arguments {
    std::string path;
    std::size_t top = 10;
    bool as_json = false;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& command = *app.add_subcommand("trace", "Say where the time of a traced job went");
  command.add_option("FILE", given->path, "What the setting `trace` has written")->required();
  command.add_option("--top", given->top, "How many operations to list (10)");
  command.add_flag("--json", given->as_json, "As JSON");
  command.callback([given] {
    const Json report = read_trace(given->path).report(given->top);
    if (given->as_json) return fmt::print("{}\n", report.dump(2));
    print(report);
  });
}

}  // namespace lockstep::cli
