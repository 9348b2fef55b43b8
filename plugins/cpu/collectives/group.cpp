#include "collectives/group.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep::cpu {

std::size_t Group::bytes_for(int size) {
  if (size > kMostRanks) {
    throw plugin::Error(LKS_UNSUPPORTED, fmt::format("{} ranks cannot share memory: the most is {}",
                                                     size, kMostRanks));
  }
  const auto ranks = static_cast<std::size_t>(size);
  return sizeof(Header) + ranks * sizeof(Member) +
         ranks * ranks * (sizeof(Pipe) + mailbox_bytes_for(size));
}

Group::Group(const lks_group& group)
    : rank_(group.rank),
      size_(group.size),
      timeout_(group.timeout_seconds),
      segment_(group, bytes_for(group.size)),
      header_(*reinterpret_cast<Header*>(segment_.data())),
      members_(reinterpret_cast<Member*>(&header_ + 1)),
      pipes_(reinterpret_cast<Pipe*>(members_ + size_)),
      mailboxes_(reinterpret_cast<std::byte*>(pipes_ + std::ptrdiff_t{size_} * size_)) {}

Group::~Group() {
  members_[rank_].left = 1;
  doorbell().ring();
}

void Group::fail(lks_status code, std::string_view message, int culprit) noexcept {
  if (has_cause_.test_and_set()) {
    while (!has_failed()) continue;  // Another thread of this rank is about to give the verdict.
    return;
  }
  lks_error& cause = members_[rank_].cause;
  cause.code = code;
  cause.rank = culprit;
  plugin::copy_text(cause.message, message);
  std::int32_t none = 0;
  header_.verdict.compare_exchange_strong(none, 1 + rank_);
  doorbell().ring();
}

void Group::throw_first_cause() const {
  const int reporter = header_.verdict.load() - 1;
  const lks_error& cause = members_[reporter].cause;
  if (cause.code == LKS_ABORTED && reporter != rank_) {
    throw plugin::Error(LKS_PEER_FAILED,
                        fmt::format("rank {} gave up: {}", reporter, cause.message), reporter);
  }
  throw plugin::Error(cause.code, cause.message, cause.rank);
}

bool Watch::is_due(const Group& group) {
  // A look costs a system call for each absent peer.
  constexpr std::chrono::milliseconds kInterval{10};
  const auto now = Clock::now();
  if (!std::exchange(stalled_, true)) since_ = looked_ = now;
  if (now - looked_ < std::min<std::chrono::duration<double>>(kInterval, group.timeout()))
    return false;
  // While this rank was itself stopped, as by Ctrl-Z, its peers may have been too.
  constexpr std::chrono::milliseconds kLongestCounted{250};
  if (now - looked_ > kLongestCounted) since_ += now - looked_ - kLongestCounted;
  looked_ = now;
  return true;
}

std::optional<plugin::Error> Watch::verdict(const Group& group, int peer,
                                            const plugin::Call& call) const {
  const auto error = [&](lks_status code, std::string_view fate, std::string_view advice = "") {
    return plugin::Error(code,
                         fmt::format("rank {} {} while rank {} needed it for {}{}", peer, fate,
                                     group.rank(), call.describe(), advice),
                         peer);
  };
  const bool alive = group.is_alive(peer);  // First, since a rank that has left may have ended too.
  if (group.has_left(peer)) return error(LKS_PEER_FAILED, "left the job");
  if (!alive) return error(LKS_PEER_FAILED, "died");
  if (looked_ - since_ < group.timeout()) return std::nullopt;
  return error(LKS_TIMEOUT, fmt::format("did not answer for {:g} s", group.timeout().count()),
               ". It may be waiting in another call. If it is only slow, raise LOCKSTEP_TIMEOUT.");
}

}  // namespace lockstep::cpu
