// The sums of tools/benchmarks/peers/all_reduce_mpi.cpp.
#include <fmt/format.h>

#include <cmath>

#include <lockstep/communicator.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/env.hpp>

#include "bench/benchmarks.hpp"

namespace lockstep::bench {

void all_reduce() {
  Env env;
  const Communicator world = join(env);
  if (world.size() == 1)
    env.log(LogLevel::warning,
            "one rank exchanges nothing. Try: lockstep run -n 2 -- lockstep bench all-reduce");
  const double ranks = world.size();
  for (const int bytes : {8, 1 << 10, 1 << 16, 1 << 20, 1 << 26}) {
    const Tensor x = empty(env, {bytes / 4});
    // So few calls between refills that the repeated sums stay finite.
    const int calls =
        std::clamp((1 << 26) / bytes, 2, static_cast<int>(100 / std::log2(std::max(ranks, 2.0))));
    const double expected = 1e-3 * ranks * (ranks + 1) / 2 * std::pow(ranks, calls - 1);
    std::vector<double> times(21);
    for (double& time : times) {
      fill(x, 1e-3 * (world.rank() + 1));
      x.wait();
      world.barrier();
      time = seconds_of([&] {
        for (int call = 0; call < calls; ++call) {
          world.all_reduce(x);
          x.wait();
        }
      });
    }
    if (!std::ranges::all_of(x.to_vector(),
                             [&](float sum) { return std::abs(sum / expected - 1) < 1e-4; }))
      throw Error(ErrorCode::failed, fmt::format("the sum of {} bytes is wrong", bytes));
    if (world.rank() == 0) fmt::print("{} {:.2f}\n", bytes, median(times) / calls * 1e6);
  }
  env.close();
}

}  // namespace lockstep::bench
