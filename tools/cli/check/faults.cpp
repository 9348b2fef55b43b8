// How collectives must fail. On an asynchronous device the host does the rest, so less is asked.
#include <unistd.h>

#include <thread>

#include "check/checks.hpp"
#include "check/fenced.hpp"
#include "check/participant.hpp"

namespace lockstep::check {
namespace {

constexpr int kAbsent = 0;

void need_peers(const Participant& participant) {
  if (participant.place.world_size == 1) conclude(kNotSupported, "it cannot be tried on one rank");
}

void need_synchronous(const Participant& participant) {
  need_peers(participant);
  if (participant.fixture.has(LKS_DEVICE_ASYNCHRONOUS))
    conclude(kNotSupported, "on an asynchronous device, the host sees to this");
}

Refusal all_reduce(const Participant& participant, int count = 8) {
  const Fenced values(participant.fixture, Array::of(LKS_F32, Doubles(count)), false);
  values.upload(participant.stream());
  const lks_buffer buffer = values.buffer();
  lks_collective call{};
  call.kind = LKS_ALL_REDUCE;
  call.count = count;
  call.inputs = &buffer;
  call.output = buffer;
  return participant.attempt(call);
}

// A `culprit` must be named only on a synchronous device.
void expect_failure(const Participant& participant, const Refusal& refusal, std::string_view when,
                    lks_status code, int culprit) {
  const int rank = participant.place.rank;
  if (!refusal) fail("an all_reduce succeeded on rank {} {}", rank, when);
  if (participant.fixture.has(LKS_DEVICE_ASYNCHRONOUS)) return;
  if (refusal->code != code)
    fail("{}, rank {} got the status {}, not {}: {}", when, rank, refusal->code, code,
         refusal->text());
  if (culprit >= 0 && refusal->rank != culprit)
    fail("{}, the error on rank {} blames rank {}: {}", when, rank, refusal->rank, refusal->text());
}

std::string check_timeout(const BarePlugin& plugin) {
  const Participant participant(plugin, LKS_ALL_REDUCE, 1);
  need_peers(participant);
  if (participant.place.rank != kAbsent)
    expect_failure(participant, all_reduce(participant), "while rank 0 was absent", LKS_TIMEOUT,
                   kAbsent);
  participant.barrier_at("done");
  if (participant.place.rank == kAbsent) participant.abort("the check is over");
  return {};
}

std::string check_abort(const BarePlugin& plugin) {
  const Participant participant(plugin, LKS_ALL_REDUCE);
  need_peers(participant);
  // Only on a synchronous device must an abort reach the peers.
  const bool aborts =
      participant.place.rank == kAbsent || participant.fixture.has(LKS_DEVICE_ASYNCHRONOUS);
  std::jthread aborter([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (aborts) participant.abort("the check has aborted it");
  });
  if (participant.place.rank != kAbsent)
    expect_failure(participant, all_reduce(participant), "after rank 0 had aborted",
                   LKS_PEER_FAILED, kAbsent);
  aborter.join();
  if (!all_reduce(participant))
    fail("an all_reduce succeeded on rank {} after an abort", participant.place.rank);
  participant.barrier_at("done");
  return {};
}

std::string check_disagreement(const BarePlugin& plugin) {
  const Participant participant(plugin, LKS_ALL_REDUCE);
  need_synchronous(participant);
  expect_failure(participant, all_reduce(participant, participant.place.rank == 1 ? 9 : 8),
                 "with counts that differ", LKS_INVALID_ARGUMENT, -1);
  participant.barrier_at("done");
  return {};
}

template <bool Dies>
std::string check_loss(const BarePlugin& plugin) {
  Participant participant(plugin, LKS_ALL_REDUCE);
  need_synchronous(participant);
  participant.barrier_at("made");
  if (participant.place.rank != kAbsent) {
    expect_failure(participant, all_reduce(participant),
                   Dies ? "after rank 0 had died" : "after rank 0 had left", LKS_PEER_FAILED,
                   kAbsent);
  } else if (Dies) {
    conclude(kPass, "");
  } else {
    participant.leave();
  }
  if (!Dies) participant.barrier_at("done");
  return {};
}

}  // namespace

Checks collective_fault_checks() {
  const char* needs = "collectives.all_reduce";
  return {{"collectives.timeout", "A request fails at the timeout, and frees its stream", needs,
           check_timeout, true},
          {"collectives.abort", "An abort from any thread fails open and later requests", needs,
           check_abort, true},
          {"collectives.disagreement", "Ranks that disagree on a call all get an error", needs,
           check_disagreement, true},
          {"collectives.departure", "A rank that has left is named without a wait for the timeout",
           needs, check_loss<false>, true},
          {"collectives.death", "A rank that has died is named without a wait for the timeout",
           needs, check_loss<true>, true}};
}

}  // namespace lockstep::check
