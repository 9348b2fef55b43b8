// `lockstep bench`.
#include <CLI/CLI.hpp>

#include "bench/benchmarks.hpp"
#include "commands.hpp"

namespace lockstep::cli {

void add_bench_command(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("bench", "Measure the scheduler, collectives or operations");
  command.require_subcommand(0, 1);
  command.callback([&command] {
    if (command.get_subcommands().empty())
      throw CLI::RequiredError("One of tasks, all-reduce and ops");
  });
  // Each line takes seconds, so a pipe should get it at once.
  command.preparse_callback([](std::size_t) { std::setvbuf(stdout, nullptr, _IOLBF, 0); });
  const auto count = std::make_shared<int>(100'000);
  command.add_subcommand("tasks", "Print lines of: graph, work, nanoseconds a task")
      ->callback([count] { bench::tasks(*count); })
      ->add_option("--count", *count, "How many tasks a graph has (100000)")
      ->check(CLI::Range(1, 1'000'000'000));
  command.add_subcommand("all-reduce", "Under `run`, print lines of: bytes, microseconds")
      ->callback(bench::all_reduce);
  command.add_subcommand("ops", "Print lines of: operation, size, microseconds, rate, unit")
      ->callback(bench::operations);
}

}  // namespace lockstep::cli
