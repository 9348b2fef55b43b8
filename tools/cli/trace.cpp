// `lockstep trace`.
#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <fstream>
#include <map>
#include <ranges>
#include <unordered_map>
#include <utility>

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
      ranks_[rank].threads_from[event.at("ts")] = event.at("args").at("count");
    if (event.at("ph") != "X") return;
    const std::string category = event.at("cat");
    const double start = event.at("ts");
    const double length = event.at("dur");
    Rank& own = ranks_[rank];
    own.first = std::min(own.first, start);
    own.last = std::max(own.last, start + length);
    if (category == "instruction" || category == "help") own.computing += length;
    if (category == "device") own.on_streams[event.at("tid")] += length;
    if (category == "wait") own.waiting += length;
    const Json details = event.value("args", Json::object());
    own.computing += details.value("busy", 0.0);
    if (details.contains("peer")) ranks_[details["peer"]].caused += length;
    if (category == "phase" || category == "wait" || category == "help") return;
    ++operations_[name].calls;
    operations_[name].time += length;
    // The second key is that of release 1.
    const std::string id = details.value("collective", details.value("meeting", "0"));
    if (const std::uint64_t collective_id = std::stoull(id, nullptr, 16))
      collectives_[collective_id].push_back({rank, start, length});
  }

  [[nodiscard]] bool empty() const { return operations_.empty(); }

  // A rank waits in a collective until the last one has come.
  void settle() {
    for (const auto& [number, arrivals] : collectives_) {
      const Arrival& last = *std::ranges::max_element(arrivals, {}, &Arrival::start);
      for (const Arrival& each : arrivals) {
        const double wait = std::min(last.start - each.start, each.length);
        ranks_[last.rank].caused += wait;
        // A device's waits have no spans of their own.
        if (!ranks_[each.rank].on_streams.empty()) ranks_[each.rank].waiting += wait;
      }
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
                                 {"threads", rank.threads_from.rbegin()->second},
                                 {"seconds", rank.span() / 1e6},
                                 {"idle", rank.idle()},
                                 {"waited_seconds", rank.waiting / 1e6},
                                 {"awaited_seconds", rank.caused / 1e6}});
      if (rank.caused > std::max(most, kNotable * rank.span())) report["awaited_rank"] = number;
      most = std::max(most, rank.caused);
    }
    return report;
  }

 private:
  static constexpr double kNotable = 0.02;  // Ranks are never quite in step.

  struct Operation {
    std::int64_t calls = 0;
    double time = 0;
  };

  struct Rank {
    std::map<double, int> threads_from{{0, 1}};
    double first = std::numeric_limits<double>::infinity();
    double last = 0;
    double computing = 0;
    std::map<int, double> on_streams;
    double waiting = 0;
    double caused = 0;

    [[nodiscard]] double span() const { return std::max(last - first, 0.0); }

    // Of its busiest stream if it has any, and else of its threads.
    [[nodiscard]] double idle() const {
      if (span() == 0) return 1;
      double busy = on_streams.empty() ? computing / capacity() : 0;
      for (const auto& [stream, time] : on_streams) busy = std::max(busy, time / span());
      return std::max(1 - busy, 0.0);
    }

    // The time of all its threads together. Each Env may have another number of them.
    [[nodiscard]] double capacity() const {
      double total = 0;
      double until = last;
      for (const auto& [from, threads] : threads_from | std::views::reverse) {
        const double start = std::clamp(from, first, until);
        total += threads * (std::exchange(until, start) - start);
      }
      return total;
    }
  };

  struct Arrival {
    int rank;
    double start;
    double length;
  };

  std::map<std::string, Operation> operations_;
  std::map<int, Rank> ranks_;
  std::unordered_map<std::uint64_t, std::vector<Arrival>> collectives_;
};

// An event has a line to itself. A rank that was killed while it wrote may have left a broken one.
Summary read_trace(const std::string& path) {
  std::ifstream file(path);
  if (file) file.peek();  // A folder opens, too.
  if (file.fail())
    throw Error(ErrorCode::invalid_setting,
                fmt::format("cannot read {}: {}", path, std::generic_category().message(errno)));
  if (file.eof()) throw Error(ErrorCode::bad_file, fmt::format("{} is empty", path));
  std::string line;
  if (!std::getline(file, line) || line != "[" || !std::getline(file, line) ||
      line.find(R"("name":"lockstep")") == std::string::npos)
    throw Error(ErrorCode::bad_file, fmt::format("{} is no trace as Lockstep writes it", path));
  Summary summary;
  int broken = 0;
  bool has_end = false;
  while (std::getline(file, line)) {
    if (line.ends_with(',')) line.pop_back();
    has_end = line == "]";
    if (has_end || line.find(R"("cat":"order")") != std::string::npos) continue;
    try {
      summary.add(Json::parse(line));
    } catch (const std::exception&) {
      ++broken;
    }
  }
  if (broken > 0)
    fmt::print(stderr, "lockstep: warning: broken lines of {} are left out: {}\n", path, broken);
  if (!has_end) fmt::print(stderr, "lockstep: warning: {} is cut short\n", path);
  if (summary.empty()) fmt::print(stderr, "lockstep: warning: {} has no instruction\n", path);
  summary.settle();
  return summary;
}

// As JSON writes it, and with no control character left that a terminal might obey.
std::string printable(const Json& name) {
  const std::string text = name.dump();
  std::string result;
  for (std::size_t i = 1; i + 1 < text.size(); ++i) {
    const bool is_c1 = text[i] == '\xC2' && static_cast<unsigned char>(text[i + 1]) < 0xA0;
    if (is_c1) ++i;
    result += is_c1 || text[i] == '\x7F'
                  ? fmt::format("\\u{:04x}", static_cast<unsigned char>(text[i]))
                  : std::string(1, text[i]);
  }
  return result;
}

void print(const Json& report) {
  const auto number = [](const Json& object, const char* key) {
    return object.at(key).get<double>();
  };
  fmt::print("{:>9} {:>6} {:>10} {:>10}  {}\n", "seconds", "share", "calls", "µs a call",
             "operation");
  for (const Json& each : report.at("operations")) {
    fmt::print("{:9.3f} {:5.1f}% {:10.0f} {:10.1f}  {}\n", number(each, "seconds"),
               100 * number(each, "share"), number(each, "calls"),
               1e6 * number(each, "seconds") / number(each, "calls"), printable(each.at("name")));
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
    int top = 10;
    bool as_json = false;
  };
  const auto given = std::make_shared<Arguments>();
  CLI::App& command = *app.add_subcommand("trace", "Say where the time of a traced job went");
  command.add_option("FILE", given->path, "What the setting `trace` has written")->required();
  command.add_option("--top", given->top, "How many operations to list (10)")
      ->check(CLI::Range(0, 1'000'000));
  command.add_flag("--json", given->as_json, "As JSON");
  command.callback([given] {
    const Json report = read_trace(given->path).report(given->top);
    if (given->as_json) return fmt::print("{}\n", report.dump(2));
    print(report);
  });
}

}  // namespace lockstep::cli
