// Times a backend's operations, copies and collectives, for the report of tools/gpu-check.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string_view>
#include <vector>

#include <lockstep/lockstep.hpp>

namespace {

using namespace lockstep;  // NOLINT(google-build-using-namespace)

void describe_device(const Env& env) {
  const Health state = health(env);
  std::printf(
      "%s device %d: %s, %s, %.1f GiB\nuncorrected errors: %s %s\n", env.settings().backend.c_str(),
      env.settings().device, env.device().name, env.device().pci_address,
      static_cast<double>(env.device().memory_bytes) / (1 << 30),
      state.uncorrected_errors ? std::to_string(*state.uncorrected_errors).c_str() : "unknown;",
      state.detail.c_str());
}

// Prints the median of 5 batches after a first one, and `amount` of `unit` in that time.
void measure(const Communicator& world, const char* name, int calls, double amount,
             const char* unit, const std::function<void()>& call) {
  std::vector<double> seconds;
  for (int batch = 0; batch < 6; ++batch) {
    world.runtime().wait();
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    world.runtime().wait();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls);
  }
  std::sort(seconds.begin() + 1, seconds.end());
  if (world.rank() == 0)
    std::printf("%-28s %10.1f us %10.4g %s\n", name, seconds[3] * 1e6, amount / seconds[3], unit);
}

void measure_all(const Env& env) {
  const Communicator world = join(env);
  const bool is_gpu = (env.device().flags & LKS_DEVICE_ACCELERATOR) != 0;
  const std::int64_t edge = is_gpu ? 4096 : 512;
  const Tensor x = uniform(env, {edge, edge});
  const Tensor y = zeros(env, x.shape());
  const Tensor z = zeros(env, x.shape());
  const Tensor one = zeros(env, {1});
  const double gigabytes = static_cast<double>(x.buffer().size()) / 1e9;
  std::vector<std::byte> host(x.buffer().size());
  if (world.rank() == 0) std::printf("%d ranks, on %s\n", world.size(), describe(x).c_str());

  measure(world, "matmul", 5, 2e-12 * static_cast<double>(edge * edge * edge), "TFLOP/s",
          [&] { matmul(x, x, Transpose::none, into(y)); });
  measure(world, "add", 20, 3 * gigabytes, "GB/s", [&] { add(x, y, into(z)); });
  measure(world, "sum", 20, gigabytes, "GB/s", [&] { sum(x); });
  measure(world, "sum of each column", 20, gigabytes, "GB/s", [&] { sum(x, 0); });
  measure(world, "uniform", 20, gigabytes, "GB/s", [&] { fill_uniform(z, env.random()); });
  measure(world, "write", 3, gigabytes, "GB/s", [&] { env.write(z.buffer(), host); });
  measure(world, "read", 3, gigabytes, "GB/s", [&] { env.read(host, z.buffer()); });
  measure(world, "add of 1 element", 1000, 1, "calls/s", [&] { add(one, one, into(one)); });
  measure(world, "the same, each awaited", 100, 1, "calls/s",
          [&] { add(one, one, into(one)).wait(); });
  measure(world, "all-reduce", 3, gigabytes, "GB/s", [&] { world.all_reduce(z); });
  measure(world, "all-reduce of 1 element", 100, 1, "calls/s", [&] { world.all_reduce(one); });
  measure(world, "shard sum", 3, gigabytes, "GB/s",
          [&] { world.shard_sum(std::vector{x, y}, 2 * world.size(), into(z)); });
}

}  // namespace

int main(int argc, char** argv) {
  try {
    Env env;
    if (argc > 1 && argv[1] == std::string_view("--describe")) {
      describe_device(env);
    } else {
      measure_all(env);
    }
    env.close();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "timings: %s\n", error.what());
    return exit_status(error);
  }
}
