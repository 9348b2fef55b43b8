#include "collectives/mirror.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstring>
#include <filesystem>

namespace lockstep::cpu {
namespace {

std::unique_ptr<Wire> open_wire(const Wire::Setup& setup) {
  static const char kInside = 0;
  Dl_info plugin{};
  dladdr(&kInside, &plugin);
  const auto path = std::filesystem::path(plugin.dli_fname).replace_filename("transport_gloo.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "lks_open_wire") : nullptr;
  if (entry == nullptr) {
    throw plugin::Error(LKS_FAILED,
                        fmt::format("this job needs Gloo, which Lockstep was built without or "
                                    "cannot load: {}",
                                    dlerror()));
  }
  plugin::ErrorSlot error;
  std::unique_ptr<Wire> wire(reinterpret_cast<decltype(&lks_open_wire)>(entry)(setup, &error));
  if (!wire) throw plugin::Error(error.code, error.text(), error.rank);
  return wire;
}

template <class T>
Bytes bytes_of(const T& object) {
  return std::as_bytes(std::span(&object, 1));
}

}  // namespace

Mirror::Mirror(Group& group, const lks_group& given) : group_(group), peers_(given.size) {
  for (int rank = 0; rank < given.size; ++rank) {
    if (given.hosts[rank] == given.hosts[given.rank]) continue;
    remote_.push_back(rank);
    peers_[rank].member = std::make_unique<Member>();
  }
  wire_ = open_wire({given, sizeof(Head) + std::max(Slot::kBytes, group.mailbox_bytes()),
                     [this](int peer, Bytes frame) { receive(peer, frame); },
                     [this](int peer) {
                       peers_[peer].is_lost = true;
                       group_.doorbell().ring();
                     }});
}

Mirror::~Mirror() {
  using Clock = std::chrono::steady_clock;
  const auto deadline =
      Clock::now() + std::chrono::milliseconds(group_.has_failed() ? 250 : 10'000);
  for (const int peer : remote_) send(peer, {Head::Kind::goodbye});
  for (const int peer : remote_) {
    for (auto ticket = group_.doorbell().ticket();
         !peers_[peer].has_heard_goodbye && !is_lost(peer) && Clock::now() < deadline;
         ticket = group_.doorbell().ticket())
      group_.doorbell().sleep(ticket, std::chrono::milliseconds(50));
  }
  wire_->stop();
}

void Mirror::send(int peer, const Head& head, Bytes body) noexcept {
  wire_->send(peer, bytes_of(head), body);
}

void Mirror::post(std::uint64_t round) {
  const Slot& own = group_.slot(group_.rank(), round);
  for (const int peer : remote_) {
    const Bytes bytes = std::exchange(peers_[peer].attached, {});
    const bool is_mail = bytes.data() == group_.outbox(peer);
    const std::byte* start = is_mail ? group_.first_mailbox() : own.bytes.data();
    send(peer,
         {is_mail ? Head::Kind::mailbox : Head::Kind::slot, round,
          bytes.empty() ? 0 : static_cast<std::uint64_t>(bytes.data() - start), own.call},
         bytes);
  }
}

void Mirror::write_pipe(int peer, Bytes bytes) { send(peer, {Head::Kind::written}, bytes); }

// The writer stalls only at a full pipe, so it need not hear of every byte.
void Mirror::report_read(int peer) {
  const std::uint64_t read = group_.pipe(peer, group_.rank()).read;
  if (read - peers_[peer].reported_read < Pipe::kBytes / 4) return;
  peers_[peer].reported_read = read;
  send(peer, {Head::Kind::read, read});
}

void Mirror::report_failure(const Cause& cause) noexcept {
  for (const int peer : remote_) send(peer, {Head::Kind::failure}, bytes_of(cause));
}

FrameLimits Mirror::limits_for(int peer) const {
  const auto mailbox = [&](std::uint64_t from, std::uint64_t to) {
    return (from * group_.size() + to) * group_.mailbox_bytes();
  };
  const Pipe& from = group_.pipe(peer, group_.rank());
  const Pipe& to = group_.pipe(group_.rank(), peer);
  return {.slot_bytes = sizeof(Slot::bytes),
          .mailbox_bytes = group_.mailbox_bytes(),
          .mailboxes = {mailbox(peer, group_.rank()), mailbox(group_.rank(), peer)},
          .pipe_room = Pipe::kBytes - (from.written - from.read),
          .read = to.read,
          .written = to.written,
          .cause_bytes = sizeof(Cause)};
}

void Mirror::receive(int peer, Bytes frame) {
  const auto refuse = [&](std::string_view flaw) {
    group_.fail(LKS_PEER_FAILED, fmt::format("rank {} has sent a bad frame: {}", peer, flaw), peer);
  };
  Head head{};
  if (frame.size() < sizeof(head)) return refuse("it is too short");
  std::memcpy(&head, frame.data(), sizeof(head));
  const Bytes body = frame.subspan(sizeof(head));
  if (const auto flaw = flaw_in(head, body.size(), limits_for(peer)); !flaw.empty())
    return refuse(flaw);
  switch (head.kind) {
    case Head::Kind::slot:
    case Head::Kind::mailbox: {
      Slot& slot = group_.slot(peer, head.number);
      std::ranges::copy(
          body, (head.kind == Head::Kind::slot ? slot.bytes.data() : group_.first_mailbox()) +
                    head.offset);
      slot.call = head.call;
      slot.round = head.number;
      break;
    }
    case Head::Kind::written: group_.pipe(peer, group_.rank()).put(body); break;
    case Head::Kind::read: group_.pipe(group_.rank(), peer).read = head.number; break;
    case Head::Kind::failure: {
      Cause cause{};
      std::memcpy(&cause, body.data(), sizeof(cause));
      cause.error.message[sizeof(cause.error.message) - 1] = '\0';
      if (cause.error.code == LKS_OK || cause.error.rank < -1 ||
          cause.error.rank >= group_.size() || cause.reporter < 0 ||
          cause.reporter >= group_.size())
        return refuse("its error is of no rank, or is none");
      group_.adopt_failure(cause);
      break;
    }
    case Head::Kind::goodbye:
      member(peer)->left = 1;
      send(peer, {Head::Kind::heard_goodbye});
      break;
    case Head::Kind::heard_goodbye: peers_[peer].has_heard_goodbye = true; break;
  }
  group_.doorbell().ring();
}

}  // namespace lockstep::cpu
