// Softmax cross-entropy and its gradient. A team of neighbouring threads shares each row.
#include <cmath>
#include <limits>

#include <lockstep/plugin/elementary.h>

#include "kernels/teams.cuh"

namespace lockstep::gpu {
namespace {

struct Rows {
  int64_t count;
  int64_t classes;
  int members;  // Of a team.
  int teams = kThreads / members;

  Rows(int64_t rows, int64_t columns)
      : count(rows),
        classes(columns),
        members(power_of_two_for(divide_up(columns, kRun), kThreads)) {}

  [[nodiscard]] constexpr int64_t tiles() const { return divide_up(count, teams); }

  // Calls use(row, member, peak, sum of exp(logit - peak)) on the team of each row whose label is
  // in range. A NaN is passed over by the peak, and then reaches the sum.
  template <class Use>
  __device__ void for_each(const float* logits, const int64_t* labels, OutOfRange* record,
                           const Use& use) const {
    const int member = thread_in_block() % members;
    for_each_tile(tiles(), [&](int64_t tile) {
      const int64_t row = tile * teams + thread_in_block() / members;
      const int64_t length = row < count ? classes : 0;
      float peak = -std::numeric_limits<float>::infinity();
      for (int64_t i = member; i < length; i += members)
        peak = fmaxf(peak, logits[row * classes + i]);
      peak = merge_team(peak, members, 1, [](float a, float b) { return fmaxf(a, b); });
      const auto add = [](float a, float b) { return a + b; };
      const auto run = [&](int64_t first) {
        return merge_run(
            [&](int i) {
              return first + i < length ? lks_exp(logits[row * classes + first + i] - peak) : 0.0F;
            },
            add);
      };
      const float total = merge_terms(0, classes > 0 ? classes : 1, members, 1, run, add);
      if (row < count && is_in_range(labels, row, classes, member == 0, record))
        use(row, member, peak, total);
    });
  }
};

__global__ void forward_kernel(float* losses, const float* logits, const int64_t* labels, Rows rows,
                               OutOfRange* record) {
  rows.for_each(logits, labels, record, [&](int64_t row, int member, float peak, float sum) {
    if (member == 0)
      losses[row] = canonical(lks_log(sum) + (peak - logits[row * rows.classes + labels[row]]));
  });
}

__global__ void backward_kernel(float* dlogits, const float* logits, const int64_t* labels,
                                Rows rows, float scale, OutOfRange* record) {
  rows.for_each(logits, labels, record, [&](int64_t row, int member, float peak, float sum) {
    const int64_t label = labels[row];
    for (int64_t i = member; i < rows.classes; i += rows.members) {
      const int64_t place = row * rows.classes + i;
      dlogits[place] =
          canonical((lks_exp(logits[place] - peak) / sum - (i == label ? 1.0F : 0.0F)) * scale);
    }
  });
}

void forward(Stream& stream, lks_type /*type*/, Pointer losses, Pointer logits, Pointer labels,
             int64_t count, int64_t classes) {
  const Rows rows(count, classes);
  launch_tiles<forward_kernel>(stream, rows.tiles(), losses, logits, labels, rows,
                               stream.check_range(RangeCheck::Subject::label, classes));
}

void backward(Stream& stream, lks_type /*type*/, Pointer dlogits, Pointer logits, Pointer labels,
              int64_t count, int64_t classes, double scale) {
  const Rows rows(count, classes);
  launch_tiles<backward_kernel>(stream, rows.tiles(), dlogits, logits, labels, rows,
                                static_cast<float>(scale),
                                stream.check_range(RangeCheck::Subject::label, classes));
}

}  // namespace

OperationList loss_operations() {
  static constexpr std::array kList{
      operation<forward>(LKS_OP_SOFTMAX_CROSS_ENTROPY, kF32),
      operation<backward>(LKS_OP_SOFTMAX_CROSS_ENTROPY_BACKWARD, kF32),
  };
  return kList;
}

}  // namespace lockstep::gpu
