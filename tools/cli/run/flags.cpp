#include "run/flags.hpp"

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include <charconv>

namespace lockstep::cli {
namespace {

template <class Number>
Number number_in(std::string_view flag, std::string_view text, Number lowest, Number highest) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error == std::errc{} && end == text.end() && number >= lowest && number <= highest)
    return number;
  throw CLI::ValidationError(fmt::format("{} has \"{}\", where it needs a number from {} to {}",
                                         flag, text, lowest, highest));
}

}  // namespace

CLI::App& add_run_command(CLI::App& app, RunOptions& options) {
  using Seconds = std::chrono::duration<double>;
  using Restart = RunOptions::Restart;
  constexpr int kMostRanks = 1024;
  CLI::App& command = *app.add_subcommand("run", "Start and supervise the ranks of a job");
  const auto add = [&](const char* flag, const char* value, const char* help,
                       const std::function<void(const std::string&)>& take) {
    return command.add_option_function<std::string>(flag, take, help)->type_name(value);
  };
  add("-n", "N|MIN:MAX", "How many ranks to start. With a range, one on each healthy accelerator",
      [&](const std::string& text) {
        const std::size_t colon = text.find(':');
        options.is_elastic = colon != std::string::npos;
        options.least_ranks = number_in("-n", text.substr(0, colon), 1, kMostRanks);
        options.most_ranks =
            number_in("-n", text.substr(colon + 1), options.least_ranks, kMostRanks);
      })
      ->required();
  add("--restart", "WHEN", "After which failures to start again (hardware)",
      [&](const std::string& text) {
        options.restart = text == "always"  ? Restart::always
                          : text == "never" ? Restart::never
                                            : Restart::hardware;
      })
      ->check(CLI::IsMember({"hardware", "always", "never"}));
  add("--max-restarts", "N", "How often at the most (3)", [&](const std::string& text) {
    options.max_restarts = number_in("--max-restarts", text, 0, 1'000'000);
  });
  add("--health-check", "COMMAND",
      "Run this in a shell after a failure. Any status but 0 is a hardware fault",
      [&](const std::string& text) { options.health_check = text; });
  add("--stall-timeout", "SECONDS",
      "Fail the job if no instruction completes on any rank for this long",
      [&](const std::string& text) {
        options.stall_timeout = Seconds(number_in("--stall-timeout", text, 0.1, 1e6));
      });
  add("--grace", "SECONDS", "How long a rank may take to stop before it is killed (30)",
      [&](const std::string& text) {
        options.grace = Seconds(number_in("--grace", text, 0.0, 1e6));
      });
  add("--numa", "auto|off|NODE",
      "Bind each rank to its device's node, to none, or to this one (auto)",
      [&](const std::string& text) {
        options.binds = text != "off";
        if (text != "off" && text != "auto") options.numa_node = number_in("--numa", text, 0, 1023);
      });
  add("--log-dir", "DIR", "Also append each rank's output to a file here",
      [&](const std::string& text) { options.log_dir = text; });
  command.footer(
      "The command follows after --:\n  lockstep run -n 2 -- lockstep-fashion --epochs 1");
  command.allow_extras();
  return command;
}

}  // namespace lockstep::cli
