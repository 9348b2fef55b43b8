#include <algorithm>
#include <map>

#include <lockstep/creation.hpp>
#include <lockstep/data_loader.hpp>
#include <lockstep/detail/recorder.hpp>
#include <lockstep/detail/sharing.hpp>
#include <lockstep/detail/transaction.hpp>

#include "checks.hpp"
#include "data/prefetcher.hpp"
#include "models/passes.hpp"

namespace lockstep {

DataLoader::DataLoader(const Dataset& dataset, LoaderOptions options)
    : dataset_(&dataset), options_(std::move(options)) {
  if (options_.batch_size < 1)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("batch is {}, but must be at least 1", options_.batch_size));
  if (options_.prefetch < 0)
    throw Error(ErrorCode::invalid_setting,
                fmt::format("prefetch is {}, but must be at least 0", options_.prefetch));
  if (options_.sampler && options_.batch_sampler)
    detail::refuse("DataLoader", "give a sampler or a batch sampler, and not both");
}

DataLoader DataLoader::with_sampler(std::shared_ptr<Sampler> sampler) const {
  DataLoader other = *this;
  other.options_.sampler = std::move(sampler);
  other.options_.batch_sampler = nullptr;
  return other;
}

DataLoader DataLoader::with_batch_sampler(std::shared_ptr<BatchSampler> batch_sampler) const {
  DataLoader other = with_sampler(nullptr);
  other.options_.batch_sampler = std::move(batch_sampler);
  return other;
}

std::shared_ptr<BatchSampler> DataLoader::batch_sampler(Mode mode) const {
  if (options_.batch_sampler) return options_.batch_sampler;
  const bool trains = mode == Mode::train;
  return fixed_batches(options_.sampler ? options_.sampler
                       : trains         ? random_sampler()
                                        : sequential_sampler(),
                       options_.batch_size, options_.drop_last);
}

class Epoch::Fetcher {
 public:
  Fetcher(const Communicator& world, const DataLoader& loader, const EpochOptions& options)
      : world_(world),
        runtime_(world.runtime()),
        dataset_(loader.dataset()),
        shards_(options.shards),
        prefetch_(dataset_.only_submits() ? 0 : loader.options().prefetch),
        held_(world.shards_held(options.shards)),
        generation_(detail::generation_of(world)),
        random_(detail::stream_of(runtime_, options.mode).derive("epoch", options.number)) {
    const auto sampler = loader.batch_sampler(options.mode);
    if (world.size() > 1) detail::require_declared(*sampler, "of several ranks");
    is_per_rank_ = sampler->sampling() == Sampling::per_rank;
    check_same_ranks();
    plan = sampler->batches({dataset_.size(), options.number,
                             RandomStream(runtime_.settings().seed, "shuffle", options.number),
                             options.mode == Mode::train});
    check_plan();
    detail::check_agreement(world, {{"the number of samples", dataset_.size()},
                                    {"shards", shards_},
                                    {"the number of batches", plan.size()},
                                    {"the hash of the sampler's order", digest}});
    for (const auto& indices : plan) sizes_.push_back(std::ssize(indices));
    if (is_per_rank_) {
      const Tensor sizes = tensor(runtime_, sizes_);
      world.all_reduce(sizes);
      sizes_ = sizes.to_vector<std::int64_t>();
    }
    if (options.mode == Mode::train) last_shards_ = shards_of_last_batch(loader.options());

    next_ = std::clamp<std::int64_t>(options.first_batch, 0, std::ssize(plan));
    end_ = next_ + std::clamp<std::int64_t>(options.max_batches, 0, std::ssize(plan) - next_);
    if (prefetch_ > 0)
      read_ahead();  // A reader's workers wait for the first batch, in case of a seek.
  }

  void seek(std::int64_t number, const std::function<int(std::int64_t)>& audited) {
    const bool lacks_audits =
        audited && runtime_.settings().audit > 0 && !std::exchange(has_audits_, true);
    if (number == next_ && generation_ == detail::generation_of(world_) && !lacks_audits) return;
    prefetcher_.reset();
    uploaded_ = {};
    is_reading_ = false;
    check_same_ranks();
    next_ = number;
    generation_ = detail::generation_of(world_);
    held_ = world_.shards_held(shards_);
    audited_.clear();
    for (; audited && number < end_; ++number) {
      if (const int shard = audited(number); shard >= 0) audited_[number] = shard;
    }
  }

  std::optional<GlobalBatch> next() {
    if (next_ == end_) return std::nullopt;
    if (!is_reading_) read_ahead();
    const std::int64_t number = next_++;
    if (fetches_together && !audited_.contains(number)) return fetch_together(number);
    uploaded_ = {};
    const detail::Recorder::Scope unrecorded(nullptr);  // The dataset may be the user's.
    return prefetcher_ ? prefetcher_->take() : fetch(number);
  }

  std::vector<std::vector<std::int64_t>> plan;
  std::uint64_t digest = 0;
  bool fetches_together = false;

  [[nodiscard]] bool has_tensors() const {
    return dynamic_cast<const TensorDataset*>(&dataset_) != nullptr;
  }

 private:
  void check_same_ranks() const {
    if (is_per_rank_ && runtime_.settings().audit > 0)
      throw Error(ErrorCode::invalid_setting,
                  "with a per_rank sampler, no rank can audit another's shard. Set audit to 0.");
    if (is_per_rank_ && detail::generation_of(world_) != 0)
      throw Error(ErrorCode::unsupported, "with a per_rank sampler, the job's ranks cannot change");
  }

  void read_ahead() {
    is_reading_ = true;
    const detail::Recorder::Scope unrecorded(nullptr);
    if (const auto* reader = dynamic_cast<const detail::ReadingAhead*>(&dataset_))
      reader->expect(coming());
    if (prefetch_ > 0)
      prefetcher_.emplace(std::bind_front(&Fetcher::fetch, this), next_, end_, prefetch_);
  }

  [[nodiscard]] std::vector<std::int64_t> shards_of(std::int64_t number) const {
    std::vector<std::int64_t> shards;
    if (audited_.contains(number)) shards.push_back(audited_.at(number));
    for (std::int64_t shard = held_.begin; shard < held_.end; ++shard) shards.push_back(shard);
    return shards;
  }

  void check_plan() {
    const std::int64_t size = dataset_.size();
    if (plan.empty()) detail::refuse("DataLoader", "its {} samples make no batch", size);
    const auto absorb = [&](std::uint64_t word) {
      digest = (std::rotl(digest, 29) ^ word) * 0x9E3779B97F4A7C15U;
    };
    for (const auto& indices : plan) {
      if (indices.empty()) detail::refuse("DataLoader", "its batch sampler gave an empty batch");
      absorb(indices.size());
      for (const std::int64_t index : indices) {
        if (index < 0 || index >= size)
          detail::refuse("DataLoader", "its sampler gave the index {}, but there are {} samples",
                         index, size);
        absorb(index);
      }
    }
    if (is_per_rank_) digest = 0;
  }

  // Batch norm cannot do with one sample. So where the other batches give each shard two, a short
  // last batch takes as few shards as that needs.
  [[nodiscard]] std::int64_t shards_of_last_batch(const LoaderOptions& loader) const {
    const std::int64_t usual = plan.size() > 1 ? std::ssize(plan[plan.size() - 2]) : loader.batch;
    if (usual < 2 * (is_per_rank_ ? held_.size() : shards_)) return shards_;
    return std::clamp<std::int64_t>(std::ssize(plan.back()) / 2, 1, shards_);
  }

  [[nodiscard]] Range rows_of(std::int64_t number, std::int64_t shard) const {
    const std::int64_t most = number + 1 == std::ssize(plan) ? last_shards_ : shards_;
    const std::int64_t parts = is_per_rank_ ? std::min(most, held_.size()) : most;
    const std::int64_t part = is_per_rank_ ? shard - held_.begin : shard;
    return part < parts ? part_of(std::ssize(plan[number]), parts, part) : Range();
  }

  [[nodiscard]] std::vector<Samples> coming() const {
    std::vector<Samples> all;
    for (std::int64_t number = next_; number < end_; ++number) {
      const auto first = plan[number].begin();
      for (const std::int64_t shard : shards_of(number)) {
        if (const Range part = rows_of(number, shard); part.size() > 0)
          all.push_back({{first + part.begin, first + part.end}, {}, random_});
      }
    }
    return all;
  }

  [[nodiscard]] GlobalBatch fetch(std::int64_t number) const {
    GlobalBatch batch{plan[number], sizes_[number], {}};
    const Tensor on_device = tensor(runtime_, batch.indices);
    for (const std::int64_t shard : shards_of(number)) {
      const Range part = rows_of(number, shard);
      if (part.size() == 0) continue;
      Samples samples = samples_of(batch, on_device, part);
      Batch data = dataset_.fetch(samples);
      for (const Tensor* given : {&data.inputs, &data.targets}) {
        if (!*given || (given->shape().axes() > 0 && given->shape()[0] == part.size())) continue;
        detail::refuse("fetch", "the dataset gave {} for {} samples, and not one row for each",
                       describe(*given), part.size());
      }
      batch.shards.push_back({static_cast<int>(shard), std::move(samples), std::move(data)});
    }
    return batch;
  }

  // One upload serves many batches, so that a step needs nothing from the host.
  [[nodiscard]] Tensor take_uploaded(std::int64_t number) {
    constexpr std::size_t kEnough = std::size_t{1} << 16U;
    if (!uploaded_ || uploaded_.elements() == 0) {
      std::vector<std::int64_t> order;
      for (std::int64_t next = number; next < end_ && order.size() < kEnough; ++next)
        order.insert(order.end(), plan[next].begin(), plan[next].end());
      const detail::Recorder::Scope unrecorded(nullptr);  // Or it would shift the step's results.
      uploaded_ = tensor(runtime_, order);
    }
    const std::int64_t size = std::ssize(plan[number]);
    return std::exchange(uploaded_, uploaded_.slice(size, uploaded_.elements())).slice(0, size);
  }

  [[nodiscard]] GlobalBatch fetch_together(std::int64_t number) {
    GlobalBatch batch{plan[number], sizes_[number], {}};
    const Tensor on_device = take_uploaded(number);
    Range all = rows_of(number, held_.begin);
    for (std::int64_t shard = held_.begin; shard < held_.end; ++shard)
      all.end = std::max(all.end, rows_of(number, shard).end);
    if (all.size() == 0) return batch;
    const Batch whole = dataset_.fetch({{}, on_device.slice(all.begin, all.end), random_});
    for (std::int64_t shard = held_.begin; shard < held_.end; ++shard) {
      const Range part = rows_of(number, shard);
      if (part.size() == 0) continue;
      const auto own = [&](const Tensor& rows) {
        return rows ? rows.slice(part.begin - all.begin, part.end - all.begin) : rows;
      };
      batch.shards.push_back({static_cast<int>(shard),
                              samples_of(batch, on_device, part),
                              {own(whole.inputs), own(whole.targets)}});
    }
    return batch;
  }

  [[nodiscard]] Samples samples_of(const GlobalBatch& batch, const Tensor& on_device,
                                   Range part) const {
    return {{batch.indices.begin() + part.begin, batch.indices.begin() + part.end},
            on_device.slice(part.begin, part.end),
            random_};
  }

  const Communicator world_;
  const Runtime runtime_;
  const Dataset& dataset_;
  const int shards_;
  const int prefetch_;
  Range held_;
  int generation_;
  const RandomStream random_;
  bool is_per_rank_ = false;
  std::int64_t last_shards_ = shards_;
  std::vector<std::int64_t> sizes_;      // Of each batch, over all ranks.
  std::map<std::int64_t, int> audited_;  // By batch.
  bool has_audits_ = false;
  bool is_reading_ = false;
  std::int64_t next_ = 0;
  std::int64_t end_ = 0;
  Tensor uploaded_;  // The indices of the batches from next_ on.
  std::optional<detail::Prefetcher<GlobalBatch>>
      prefetcher_;  // Last, since its thread reads the rest.
};

Epoch::Epoch(const Communicator& world, const DataLoader& loader, const EpochOptions& options)
    : fetcher_(std::make_unique<Fetcher>(world, loader, options)) {}
Epoch::Epoch(Epoch&&) noexcept = default;
Epoch& Epoch::operator=(Epoch&&) noexcept = default;
Epoch::~Epoch() = default;

std::optional<GlobalBatch> Epoch::next() { return fetcher_->next(); }
std::int64_t Epoch::batches() const noexcept { return std::ssize(fetcher_->plan); }
std::uint64_t detail::digest_of(const Epoch& epoch) noexcept { return epoch.fetcher_->digest; }

void detail::seek(Epoch& epoch, std::int64_t batch,
                  const std::function<int(std::int64_t)>& audited) {
  epoch.fetcher_->seek(batch, audited);
}

void detail::fetch_shards_together(Epoch& epoch) noexcept {
  epoch.fetcher_->fetches_together = epoch.fetcher_->has_tensors();
}

}  // namespace lockstep
