// Lets a program that has no trainer go on when a rank dies, under `lockstep run --heal`.
//
// Every rank must hold the whole state. All ranks make these calls together, on one thread, with a
// communicator of the whole job.
#pragma once

#include <functional>

#include <lockstep/communicator.hpp>
#include <lockstep/state.hpp>

namespace lockstep {

// Calls `function` until it has come to its end on all ranks, with all that it has submitted. If a
// rank is lost meanwhile, the others call it again, with a new rank() and size(). So it must ask
// for those anew, and change no state: apply its results afterwards. Without --heal it calls it
// once.
void transaction(const Communicator& world, const std::function<void()>& function);

// Before each step: lets ranks join or leave. A replacement waits in its first call, in which
// `load` gets what `save` gives on rank 0. A rank that is to leave gets ErrorCode::stopped. The job
// gets at most `shards` ranks. Without --heal it does nothing.
void resize(const Communicator& world, int shards, const std::function<State()>& save,
            const std::function<void(const State&)>& load);

}  // namespace lockstep
