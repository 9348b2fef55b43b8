#include "check/suite.hpp"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <sstream>

#include <lockstep/error.hpp>
#include <lockstep/os/child.hpp>

#include "check/checks.hpp"

namespace lockstep::check {
namespace {

using Json = nlohmann::json;

// Each comes after the one that it needs.
Checks all_checks(const std::filesystem::path& file) {
  Checks waiting;
  for (const Checks& part :
       {description_checks(file), memory_checks(), stream_checks(), extension_checks(),
        operation_checks(), collective_checks(), collective_fault_checks()}) {
    waiting.insert(waiting.end(), part.begin(), part.end());
  }
  Checks ordered;
  for (std::set<std::string> placed{""}; !waiting.empty();) {
    const auto next = std::ranges::find_if(
        waiting, [&](const Check& check) { return placed.contains(check.needs); });
    placed.insert(next->name);
    ordered.push_back(std::move(*next));
    waiting.erase(next);
  }
  return ordered;
}

void keep_only(Checks& checks, const std::string& prefix) {
  std::set<std::string> wanted;
  for (std::size_t i = checks.size(); i-- > 0;) {
    const Check& check = checks[i];
    if (check.name.starts_with(prefix) || wanted.contains(check.name))
      wanted.insert({check.name, check.needs});
  }
  std::erase_if(checks, [&](const Check& check) { return !wanted.contains(check.name); });
  if (checks.empty())
    throw Error(ErrorCode::invalid_setting,
                fmt::format("no check has a name that starts with \"{}\"", prefix));
}

// Sets the status and the reason from what the processes have said: the first failure, if any.
void read_verdicts(Result& result, const os::ChildResult& child, int processes) {
  std::string noise;
  int verdicts = 0;
  std::istringstream lines(child.output);
  for (std::string line; std::getline(lines, line) && result.status != kFail;) {
    if (line.starts_with(kVerdictMark)) {
      const std::size_t space = line.find(' ', kVerdictMark.size());
      result.status = line.substr(kVerdictMark.size(), space - kVerdictMark.size());
      result.reason = line.substr(std::min(space, line.size() - 1) + 1);
      ++verdicts;
    } else if (!line.empty() && !line.starts_with("lockstep: rank")) {
      noise = ", saying: " + line.substr(0, 300);
    }
  }
  if (result.status == kFail) {
    result.reason += noise;
  } else if (verdicts < processes || child.timed_out || child.signal != 0 || child.status != 0) {
    result.status = kFail;
    result.reason = child.timed_out ? "it hangs"
                    : child.signal != 0
                        ? fmt::format("it crashes ({})", strsignal(child.signal))
                        : fmt::format("it ends the process with status {}", child.status);
    result.reason += noise;
  }
}

void run_in_children(Result& result, const SuiteOptions& options, int ranks) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<std::string> command{self,
                                   "check",
                                   options.file,
                                   "--here",
                                   result.name,
                                   "--timeout",
                                   std::to_string(options.timeout)};
  if (ranks > 0)
    command.insert(command.begin(), {self, "run", "-n", std::to_string(ranks), "--hosts", "1",
                                     "--grace", "1", "--"});
  read_verdicts(result, os::run_child(command, std::chrono::seconds(options.timeout + 5)),
                std::max(ranks, 1));
  if (ranks > 0 && result.status == kPass)
    result.reason = fmt::format("on {} rank{}", ranks, ranks > 1 ? "s" : "");
}

// Each process's remark is a list of words "NAME=DIGEST".
void run_repeatedly(Result& result, const SuiteOptions& options, int repeats) {
  run_in_children(result, options, 0);
  const std::string first = result.reason;
  for (int count = 1; count < repeats && result.status == kPass; ++count) {
    run_in_children(result, options, 0);
    if (result.status != kPass || result.reason == first) continue;
    const auto differs =
        static_cast<std::size_t>(std::ranges::mismatch(first, result.reason).in1 - first.begin());
    const std::size_t word = first.rfind(' ', differs - 1) + 1;
    result.status = kFail;
    result.reason = fmt::format("{} gives other bits in process {} than in the first",
                                first.substr(word, first.find('=', word) - word), count + 1);
  }
  if (result.status == kPass) result.reason = fmt::format("in {} processes", repeats);
}

int ranks_for(const Json& plugin, int most) {
  const Json devices = plugin.value("devices", Json::array());
  const bool is_accelerator = !devices.empty() && devices.front().at("accelerator") == true;
  return is_accelerator ? std::min(most, static_cast<int>(devices.size())) : most;
}

}  // namespace

void run_suite(const SuiteOptions& options, const std::function<void(const Result&)>& show) {
  Checks checks = all_checks(options.file);
  const Json plugin =
      Json::parse(detail::probe_plugin(options.file, detail::WrongSettings::are_thrown));
  for (const Json& operation : plugin.value("operations", Json::array())) {
    const std::string name = operation.at("name");
    if (std::ranges::count(checks, name, &Check::name) == 0)
      checks.push_back(own_operation_check(name));
  }
  keep_only(checks, options.only);

  std::map<std::string, std::string>
      obstacles;  // By check: the first that failed on the way to it.
  for (const Check& check : checks) {
    Result result{check.name, check.rule, "", ""};
    if (const auto obstacle = obstacles.find(check.needs); obstacle != obstacles.end()) {
      result.status = kFail;
      result.reason =
          fmt::format("not run, since {} has failed", obstacles[check.name] = obstacle->second);
    } else if (check.on_ranks && plugin.value("collectives", Json::array()).empty()) {
      result.status = kNotSupported;
      result.reason = "jobs stage their collectives through the host";
    } else if (check.repeats > 1) {
      run_repeatedly(result, options, check.repeats);
    } else {
      const int ranks = check.on_ranks ? ranks_for(plugin, options.ranks) : 0;
      run_in_children(result, options, ranks);
      if (result.status == kFail) obstacles[check.name] = check.name;
      if (ranks == 1)
        result.not_tried = options.ranks == 1
                               ? "collectives between ranks, since --ranks is 1"
                               : "collectives between ranks, since there is only one device";
      if (check.name == "arithmetic" && result.status == kNotSupported)
        result.not_tried = "results byte for byte, since it declares no known arithmetic";
      if (check.name == "graphs" && result.status == kNotSupported && !result.reason.empty())
        result.not_tried = "graphs, since " + result.reason;
    }
    show(result);
  }
}

int run_here(const SuiteOptions& options, const std::string& name) {
  const Checks checks = all_checks(options.file);
  const auto found = std::ranges::find(checks, name, &Check::name);
  const Check check = found != checks.end() ? *found : own_operation_check(name);
  watch(std::chrono::seconds(options.timeout));
  try {
    const BarePlugin plugin(options.file);
    report(kPass, check.run(plugin));
  } catch (const std::exception& error) {
    fail("{}", error.what());
  }
  entering("its exit handlers");
  return 0;
}

}  // namespace lockstep::check
