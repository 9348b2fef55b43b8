// The graphs of tools/benchmarks/peers/task_graphs.cpp, as host functions.
#include <fmt/format.h>

#include <array>

#include <lockstep/env.hpp>

#include "bench/benchmarks.hpp"

namespace lockstep::bench {
namespace {

using Cell = std::uint64_t;

constexpr int kWidth = 16;
constexpr int kRepeats = 7;

[[gnu::noinline]] void execute(Cell& cell, std::span<const Cell> inputs, int work) {
  Cell x = cell * 3 + 1;
  for (const Cell input : inputs) x = x * 31 + input;
  for (int count = 0; count < work; ++count) x = (x ^ (x >> 29U)) * 0xbf58476d1ce4e5b9U;
  cell = x;
}

// Calls task(cell), or for the stencil task(cell, left, middle, right), with the cells' numbers.
template <class Task>
void walk(std::string_view graph, int count, const Task& task) {
  const int width = graph == "chain" ? 1 : kWidth;
  const bool is_stencil = graph == "stencil";
  for (int i = 0; i < count; ++i) {
    const int column = i % kWidth;
    const int to = i / kWidth % 2 * kWidth;
    const int from = kWidth - to;
    if (is_stencil) {
      task(to + column, from + (column + kWidth - 1) % kWidth, from + column,
           from + (column + 1) % kWidth);
    } else {
      task(width == 1 ? 0 : column);
    }
  }
}

double seconds_on(const Env& env, std::string_view graph, int count, int work,
                  const std::vector<Cell>& expected) {
  std::vector<Buffer> cells;
  for (Cell one = 1; cells.size() < expected.size();)
    env.write(cells.emplace_back(env.allocate(sizeof(Cell))), std::as_bytes(std::span(&one, 1)));
  env.wait();
  const double seconds = seconds_of([&] {
    walk(graph, count, [&](int cell, auto... inputs) {
      env.submit("task", updates<Cell>(cells[cell]), reads<Cell>(cells[inputs])...,
                 [work](auto own, auto... others) {
                   execute(own[0], std::array<Cell, sizeof...(others)>{others[0]...}, work);
                 });
    });
    env.wait();
  });
  for (std::size_t i = 0; i < cells.size(); ++i) {
    Cell value = 0;
    env.read(std::as_writable_bytes(std::span(&value, 1)), cells[i]);
    if (value != expected[i])
      throw Error(ErrorCode::failed,
                  fmt::format("the result of {} differs from a serial run's", graph));
  }
  return seconds;
}

}  // namespace

void tasks(int count) {
  Env env;
  for (const std::string_view graph : {"chain", "fan", "stencil"}) {
    for (const int work : {0, 700}) {
      std::vector<Cell> expected(std::size_t{2} * kWidth, 1);
      walk(graph, count, [&](int cell, auto... inputs) {
        execute(expected[cell], std::array<Cell, sizeof...(inputs)>{expected[inputs]...}, work);
      });
      std::vector<double> times(kRepeats);
      for (double& time : times) time = seconds_on(env, graph, count, work, expected);
      fmt::print("{} {} {:.1f}\n", graph, work, median(times) / count * 1e9);
    }
  }
  env.close();
}

}  // namespace lockstep::bench
