// Prints the GFLOP/s of oneDNN's sgemm on 2048 x 2048 matrices, with its own threads.
#include <dnnl.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

int main() {
  using Clock = std::chrono::steady_clock;
  constexpr int kEdge = 2048;
  const std::vector<float> a(std::size_t{kEdge} * kEdge, 0.5F);
  const std::vector<float> b(a.size(), 0.25F);
  std::vector<float> c(a.size());
  std::vector<double> times(8);
  for (double& time : times) {
    const auto start = Clock::now();
    dnnl_sgemm('N', 'N', kEdge, kEdge, kEdge, 1, a.data(), kEdge, b.data(), kEdge, 0, c.data(),
               kEdge);
    time = std::chrono::duration<double>(Clock::now() - start).count();
  }
  std::sort(times.begin() + 1, times.end());  // The first call makes the kernels.
  std::printf("%.1f\n", 2.0 * kEdge * kEdge * kEdge / times[4] / 1e9);
  return c.back() == kEdge / 8.0F ? 0 : 1;
}
