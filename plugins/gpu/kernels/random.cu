// Operations that draw on Philox. A thread makes one block of it, for four elements.
#include <cmath>

#include <lockstep/plugin/elementary.h>
#include <lockstep/plugin/philox.h>

#include "kernels/launch.cuh"

namespace lockstep::gpu {
namespace {

struct Draw {
  int64_t count;
  int64_t key;
  int64_t stream;
  int64_t counter;

  [[nodiscard]] constexpr int64_t blocks() const { return divide_up(count, 4); }

  // Calls use(i, whether i is even, its unit value, that of i ^ 1) for each element.
  template <class Use>
  __device__ void for_each(const Use& use) const {
    for_each_index(blocks(), [&](int64_t block) {
      const lks_philox_block random =
          lks_philox(key, stream, static_cast<std::uint64_t>(counter) + block);
      for (int word = 0; word < 4; ++word) {
        const int64_t i = 4 * block + word;
        if (i < count)
          use(i, word % 2 == 0, lks_unit_float(random.words[word]),
              lks_unit_float(random.words[word ^ 1]));
      }
    });
  }
};

__global__ void uniform_kernel(float* y, Draw draw, float low, float high, float highest) {
  draw.for_each([&](int64_t i, bool, float unit, float) {
    const float value = low + unit * (high - low);
    y[i] = canonical(value < high ? value : highest);
  });
}

__global__ void normal_kernel(float* y, Draw draw, float mean, float deviation) {
  draw.for_each([&](int64_t i, bool is_even, float own, float other) {
    const float radius = sqrtf(-2 * lks_log(1 - (is_even ? own : other)));
    const float angle = 2 * (is_even ? other : own);
    y[i] = canonical(mean + deviation * (radius * (is_even ? lks_cospi(angle) : lks_sinpi(angle))));
  });
}

__global__ void dropout_kernel(float* y, const float* x, Draw draw, float threshold, float gain) {
  draw.for_each([&](int64_t i, bool, float unit, float) {
    y[i] = unit < threshold ? 0.0F : canonical(x[i] * gain);
  });
}

void uniform(Stream& stream, lks_type /*type*/, Pointer y, int64_t count, double low, double high,
             int64_t key, int64_t id, int64_t counter) {
  const Draw draw{count, key, id, counter};
  const auto from = static_cast<float>(low);
  const auto to = static_cast<float>(high);
  launch<uniform_kernel>(stream, draw.blocks(), y, draw, from, to, std::nextafter(to, from));
}

void normal(Stream& stream, lks_type /*type*/, Pointer y, int64_t count, double mean,
            double deviation, int64_t key, int64_t id, int64_t counter) {
  const Draw draw{count, key, id, counter};
  launch<normal_kernel>(stream, draw.blocks(), y, draw, static_cast<float>(mean),
                        static_cast<float>(deviation));
}

void dropout(Stream& stream, lks_type /*type*/, Pointer y, Pointer x, int64_t count,
             double probability, int64_t key, int64_t id, int64_t counter) {
  const Draw draw{count, key, id, counter};
  const auto threshold = static_cast<float>(probability);
  launch<dropout_kernel>(stream, draw.blocks(), y, x, draw, threshold,
                         threshold < 1 ? 1 / (1 - threshold) : 0);
}

}  // namespace

OperationList random_operations() {
  static constexpr std::array kList{
      operation<uniform>(LKS_OP_UNIFORM, kF32),
      operation<normal>(LKS_OP_NORMAL, kF32),
      operation<dropout>(LKS_OP_DROPOUT, kF32),
  };
  return kList;
}

}  // namespace lockstep::gpu
