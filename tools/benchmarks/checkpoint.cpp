// Times a trainer's checkpoint of a 1 GB model beside a plain synced write of as many bytes, and
// measures the memory that it needs.
//
//   checkpoint_benchmark FOLDER
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include <lockstep/lockstep.hpp>

#include "bench/benchmarks.hpp"

namespace {

using lockstep::bench::median;

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using lockstep::TrainEvent;

constexpr std::int64_t kWidth = 15'812;  // A square of these in f32 is 1 GB.
constexpr std::size_t kBytes = kWidth * kWidth * sizeof(float);
constexpr int kRounds = 7;

// A frozen matrix and a small layer that learns, so that the checkpoint is the size of the model.
class Large final : public lockstep::Model {
 public:
  explicit Large(const lockstep::Env& env)
      : head(lockstep::Sequential(lockstep::Linear(env, "head", 2, 2))),
        matrix_(uniform(env, {kWidth, kWidth})) {}

  [[nodiscard]] lockstep::Parameters parameters() const override {
    lockstep::Parameters all = head.parameters();
    all["matrix"] = matrix_;
    return all;
  }
  [[nodiscard]] lockstep::Outputs forward(const lockstep::Batch& batch,
                                          lockstep::Pass& pass) const override {
    return head.forward(batch, pass);
  }
  void backward(const lockstep::Outputs& outputs, double factor,
                lockstep::Gradients& gradients) const override {
    head.backward(outputs, factor, gradients);
  }

  const lockstep::Classifier head;

 private:
  lockstep::Tensor matrix_;
};

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024 / 1e6;
}

double plain_write(const fs::path& path, std::span<const float> values) {
  const auto start = Clock::now();
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666);
  const bool is_done = std::cmp_equal(write(file, values.data(), kBytes), kBytes) &&
                       fsync(file) == 0 && close(file) == 0;
  if (!is_done) throw std::system_error(errno, std::generic_category(), path);
  return seconds_since(start);
}

void measure(const fs::path& folder) {
  lockstep::Env env;
  Large model(env);
  const std::vector<float> values = model.parameters().at("matrix").to_vector();
  const lockstep::TensorDataset data(ones(env, {kRounds + 1, 2}),
                                     zeros(env, {kRounds + 1}, lockstep::Type::i64));
  lockstep::Sgd sgd({}, model.head.parameters());
  lockstep::Trainer trainer(
      join(env), model, sgd, {data, {.batch_size = 1}},
      {.shards = 1,
       .checkpoints = {.folder = folder, .every_steps = 1, .keep_last = kRounds},
       .progress = lockstep::ProgressStyle::none});
  std::vector<double> saves;
  std::vector<double> writes;
  Clock::time_point start;
  const double before = peak_megabytes();
  trainer.on(TrainEvent::save_checkpoint, "start",
             [&](lockstep::Trainer&) { start = Clock::now(); });
  trainer.on(TrainEvent::fetch_data_begin, "compare", [&](lockstep::Trainer& self) {
    if (self.state().steps == 0) return;
    saves.push_back(seconds_since(start));
    writes.push_back(plain_write(folder / "plain", values));
    fs::remove(folder / "plain");
    fs::remove_all(lockstep::list_checkpoints(folder).at(0).path);
    sync();
    if (saves.size() < kRounds) return;
    std::printf(
        "checkpoint %.2f s, plain write %.2f s: %.2f times its time\nextra memory %.0f MB\n",
        median(saves), median(writes), median(saves) / median(writes), peak_megabytes() - before);
    self.stop();
  });
  trainer.fit();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 2 || !fs::create_directory(argv[1]))
      throw std::invalid_argument("give a folder that does not exist yet");
    measure(argv[1]);
    fs::remove_all(argv[1]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "checkpoint_benchmark: %s\n", error.what());
    return 1;
  }
}
