#include "collectives/messages.hpp"

#include <algorithm>

#include <lockstep/plugin/types.hpp>

#include "device.hpp"

namespace lockstep::cpu {
namespace {

using collectives::Call;

// Moving a part of the ring at a time lets both ends work at once.
constexpr std::size_t kMostAtOnce = Pipe::kBytes / 4;

}  // namespace

Messages::Messages(Group& group, const lks_collective& collective) : group_(group) {
  const auto transfer = [&](std::int16_t side, int peer, Pipe& pipe, lks_buffer buffer,
                            std::uint64_t count) {
    return Transfer{peer, &pipe, Call::message(side, collective.type, count), Pointer(buffer).as(),
                    sizeof(Call) + count * plugin::type_size(collective.type)};
  };
  if (collective.kind != LKS_RECEIVE) {
    const Transfer& send = transfers_[0].emplace(transfer(LKS_SEND, collective.to,
                                                          group.pipe(group.rank(), collective.to),
                                                          collective.inputs[0], collective.count));
    // The pipe would take a small message that nobody can receive any more.
    if (group.has_left(send.peer)) {
      if (const auto verdict = watch_.verdict(group, send.peer, send.call)) group.raise(*verdict);
    }
  }
  if (collective.kind != LKS_SEND) {
    transfers_[1] =
        transfer(LKS_RECEIVE, collective.from, group.pipe(collective.from, group.rank()),
                 collective.output, collective.receive_count);
  }
}

std::size_t Messages::Transfer::movable() const {
  const std::size_t filled = pipe->written.load() - pipe->read.load();
  const std::size_t room = is_send() ? Pipe::kBytes - filled : filled;
  if (done == 0) return room >= sizeof(Call) ? sizeof(Call) : 0;
  return std::min({room, size - done, kMostAtOnce});
}

bool Messages::advance(Transfer& transfer) {
  const std::size_t size = transfer.movable();
  if (size == 0) return false;
  const auto move = [&](std::byte* data) {
    if (transfer.is_send()) return group_.write_pipe(transfer.peer, {data, size});
    group_.read_pipe(transfer.peer, {data, size});
  };
  if (transfer.done == 0) {
    Call expected = transfer.call;
    expected.kind = LKS_SEND;
    Call sent = expected;
    move(reinterpret_cast<std::byte*>(&sent));
    if (sent != expected)
      group_.raise(collectives::disagreement(transfer.peer, sent, group_.rank(), transfer.call));
  } else {
    move(transfer.data + (transfer.done - sizeof(Call)));
  }
  transfer.done += size;
  return true;
}

int Messages::test() {
  bool moved = false;
  for (std::optional<Transfer>& transfer : transfers_) {
    if (!transfer) continue;
    Transfer& open = *transfer;
    // Twice, so that a small message and its Call go in one test.
    for (int count = 0; count < 2 && open.done < open.size && advance(open); ++count) moved = true;
    if (open.done == open.size) transfer.reset();
  }
  if (!moved) {
    check_absent();
    return LKS_REQUEST_WAITING;
  }
  group_.doorbell().ring();
  watch_.progress();
  return transfers_[0] || transfers_[1] ? LKS_REQUEST_MOVING : LKS_REQUEST_DONE;
}

void Messages::check_absent() {
  const bool failed = group_.has_failed();
  if (!failed && !watch_.is_due(group_)) return;
  for (const std::optional<Transfer>& transfer : transfers_) {
    if (!transfer) continue;
    const auto verdict = watch_.verdict(group_, transfer->peer, transfer->call);
    if (transfer->movable() > 0) return;
    if (failed) group_.throw_first_cause();
    if (verdict) group_.raise(*verdict);
  }
}

void Messages::wait(std::chrono::nanoseconds limit) noexcept {
  const auto ticket = group_.doorbell().ticket();
  const auto can_move = [](const std::optional<Transfer>& transfer) {
    return transfer && transfer->movable() > 0;
  };
  if (std::ranges::none_of(transfers_, can_move) && !group_.has_failed())
    group_.doorbell().sleep(ticket, limit);
}

}  // namespace lockstep::cpu
