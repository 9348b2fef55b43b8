// Prints the microseconds of oneDNN's sgemm, with its own threads, for each size given as in
// `lockstep bench ops`.
#include <dnnl.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

namespace {

// Aligned as Lockstep's tensors are.
std::shared_ptr<float> filled(long count, float value) {
  auto* values =
      static_cast<float*>(std::aligned_alloc(64, (count * sizeof(float) + 63) / 64 * 64));
  std::fill_n(values, count, value);
  return {values, std::free};
}

}  // namespace

int main(int argc, char** argv) {
  using Clock = std::chrono::steady_clock;
  for (const std::string& size : std::vector<std::string>(argv + 1, argv + argc)) {
    long m = 0;
    long n = 0;
    long k = 0;
    char between = 0;
    std::string layout = "NN";
    std::istringstream(size) >> m >> between >> n >> between >> k >> between >> layout;
    const auto a = filled(m * k, 0.5F);
    const auto b = filled(k * n, 0.25F);
    const auto c = filled(m * n, 0);
    const long calls = std::clamp(20'000'000 / (m * n * k), 1L, 100L);
    std::vector<double> times;
    for (double total = 0; times.size() < 8 || (total < 0.2 && times.size() < 1000);
         total += times.back()) {
      const auto start = Clock::now();
      for (long call = 0; call < calls; ++call) {
        dnnl_sgemm(layout[0], layout[1], m, n, k, 1, a.get(), layout[0] == 'T' ? m : k, b.get(),
                   layout[1] == 'T' ? k : n, 0, c.get(), n);
      }
      times.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    std::sort(times.begin() + 1, times.end());  // The first call makes the kernels.
    std::printf("%s %.2f\n", size.c_str(),
                times[times.size() / 2] / static_cast<double>(calls) * 1e6);
    if (*c != static_cast<float>(k) / 8) return 1;
  }
}
