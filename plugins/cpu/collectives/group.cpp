#include "collectives/group.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "collectives/mirror.hpp"

namespace lockstep::cpu {
namespace {

bool spans_hosts(const lks_group& group) {
  return std::ranges::any_of(std::span(group.hosts, group.size),
                             [](int host) { return host != 0; });
}

// Within a host a round should stay in the cache. Between hosts it should outlast the latency.
std::size_t mailbox_bytes_for(const lks_group& group) {
  return (spans_hosts(group) ? std::max(1024 / group.size, 32) : std::max(128 / group.size, 4)) *
         std::size_t{1024};
}

}  // namespace

void Pipe::put(std::span<const std::byte> from) {
  const std::uint64_t position = written.load(std::memory_order_relaxed);
  const std::size_t run = std::min(from.size(), kBytes - position % kBytes);
  std::ranges::copy(from.first(run), bytes.data() + position % kBytes);
  std::ranges::copy(from.subspan(run), bytes.data());
  written = position + from.size();
}

void Pipe::take(std::span<std::byte> to) {
  const std::uint64_t position = read.load(std::memory_order_relaxed);
  const std::size_t run = std::min(to.size(), kBytes - position % kBytes);
  std::copy_n(bytes.data() + position % kBytes, run, to.data());
  std::copy_n(bytes.data(), to.size() - run, to.data() + run);
  read = position + to.size();
}

// Each host has the whole layout, and touches only the part that concerns its ranks.
std::size_t Group::segment_bytes() const {
  if (size_ > kMostRanks) {
    throw plugin::Error(
        LKS_UNSUPPORTED,
        fmt::format("a communicator cannot have {} ranks: the most is {}", size_, kMostRanks));
  }
  const auto ranks = static_cast<std::size_t>(size_);
  return sizeof(Header) + ranks * sizeof(Member) + ranks * ranks * (sizeof(Pipe) + mailbox_bytes_);
}

Group::Group(const lks_group& group)
    : rank_(group.rank),
      size_(group.size),
      timeout_(group.timeout_seconds),
      mailbox_bytes_(mailbox_bytes_for(group)),
      segment_(group, segment_bytes()),
      header_(*reinterpret_cast<Header*>(segment_.data())),
      pipes_(reinterpret_cast<Pipe*>(reinterpret_cast<Member*>(&header_ + 1) + size_)),
      mailboxes_(reinterpret_cast<std::byte*>(pipes_ + std::ptrdiff_t{size_} * size_)),
      mirror_(spans_hosts(group) ? std::make_unique<Mirror>(*this, group) : nullptr) {
  for (int rank = 0; rank < size_; ++rank)
    members_.push_back(is_remote(rank) ? mirror_->member(rank)
                                       : reinterpret_cast<Member*>(&header_ + 1) + rank);
  if (mirror_) mirror_->start();
}

Group::~Group() {
  spread_verdict();  // Else another host might hear of this rank's leaving before the cause of it.
  members_[rank_]->left = 1;
  doorbell().ring();
}

bool Group::is_remote(int rank) const { return mirror_ && mirror_->member(rank) != nullptr; }

bool Group::is_alive(int rank) const {
  return is_remote(rank) ? !mirror_->is_lost(rank) : rank == rank_ || segment_.is_alive(rank);
}

void Group::attach(int peer, std::span<const std::byte> bytes) { mirror_->attach(peer, bytes); }

void Group::post(std::uint64_t round, const collectives::Call& call) {
  Slot& own = slot(rank_, round);
  own.call = call;
  own.round = round;
  doorbell().ring();
  if (mirror_) mirror_->post(round);
}

void Group::write_pipe(int to, std::span<const std::byte> bytes) {
  if (!is_remote(to)) return pipe(rank_, to).put(bytes);
  pipe(rank_, to).written += bytes.size();
  mirror_->write_pipe(to, bytes);
}

void Group::read_pipe(int from, std::span<std::byte> bytes) {
  pipe(from, rank_).take(bytes);
  if (is_remote(from)) mirror_->report_read(from);
}

void Group::fail(lks_status code, std::string_view message, int culprit) noexcept {
  Cause cause{rank_, collected_, {}};
  cause.error.code = code;
  cause.error.rank = culprit;
  plugin::copy_text(cause.error.message, message);
  adopt_failure(cause);
  spread_verdict();
}

void Group::adopt_failure(const Cause& cause) noexcept {
  if (has_cause_.test_and_set()) {
    while (!has_failed()) continue;  // Another thread of this rank is about to give the verdict.
    return;
  }
  members_[rank_]->cause = cause;
  std::int32_t none = 0;
  header_.verdict.compare_exchange_strong(none, 1 + rank_);
  doorbell().ring();
}

void Group::spread_verdict() noexcept {
  if (mirror_ && has_failed()) mirror_->report_failure(first_cause());
}

void Group::throw_first_cause() const {
  const Cause& first = first_cause();
  const lks_error& cause = first.error;
  if (cause.code == LKS_ABORTED && first.reporter != rank_) {
    throw plugin::Error(LKS_PEER_FAILED,
                        fmt::format("rank {} gave up: {}", first.reporter, cause.message),
                        first.reporter);
  }
  throw plugin::Error(cause.code, cause.message, cause.rank);
}

bool Watch::is_due(const Group& group) {
  // A look costs a system call for each absent peer.
  constexpr std::chrono::milliseconds kInterval{10};
  // Most waits are over sooner than a few readings of the clock.
  constexpr int kUntimed = 8;
  if (misses_ <= kUntimed + 1) ++misses_;
  if (misses_ <= kUntimed) return false;
  const auto now = Clock::now();
  if (misses_ == kUntimed + 1) since_ = looked_ = now;
  if (now - looked_ < std::min<std::chrono::duration<double>>(kInterval, group.timeout()))
    return false;
  // While this rank was itself stopped, as by Ctrl-Z, its peers may have been too.
  constexpr std::chrono::milliseconds kLongestCounted{250};
  if (now - looked_ > kLongestCounted) since_ += now - looked_ - kLongestCounted;
  looked_ = now;
  return true;
}

std::optional<plugin::Error> Watch::verdict(const Group& group, int peer,
                                            const collectives::Call& call) const {
  const auto error = [&](lks_status code, std::string_view fate, std::string_view advice = "") {
    return plugin::Error(code,
                         fmt::format("rank {} {} while rank {} needed it for {}{}", peer, fate,
                                     group.rank(), call.describe(), advice),
                         peer);
  };
  const bool alive = group.is_alive(peer);  // First, since a rank that has left may have ended too.
  if (group.has_left(peer)) return error(LKS_PEER_FAILED, "left the job");
  if (!alive) return error(LKS_PEER_FAILED, group.is_remote(peer) ? "died or was cut off" : "died");
  if (looked_ - since_ < group.timeout()) return std::nullopt;
  return error(LKS_TIMEOUT, fmt::format("did not answer for {:g} s", group.timeout().count()),
               ". It may be waiting in another call. If it is only slow, raise LOCKSTEP_TIMEOUT.");
}

}  // namespace lockstep::cpu
