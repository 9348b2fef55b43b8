// What the ranks of `lockstep run --heal` and their launcher say to each other.
//
// Here a rank is the number that its process was started with. Replacements get new numbers.
//
// Protocol. A rank's calls and their answers are CBOR maps, whose member `is` says what they are.
// The launcher may keep a call for a while and answer "wait", and the rank then makes it again.
//
//   Call      With                                   Answer
//   hello                                            generation, with the members' position
//   watch     generation, is_broken, has_changes     the same, as they are now; or "lost"
//   report    generation, held, patience, and        a later generation; "refused"; or "dismissed"
//             either is_timeout or position
//   position  position, seed                         done
//   join      position                               generation
//   ready     (a newcomer has done a step)           done
//   withdraw  why (a newcomer is unfit)              done
//   print     line, text                             done
//   abort                                            done
#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <vector>

namespace lockstep::detail {

// If set, the job heals. Its value is the world size that the process was started with.
inline constexpr const char* kHealVariable = "LOCKSTEP_HEAL";

// The members of a job from one change to the next. Transactions count from 1.
struct Generation {
  int number = 0;
  std::vector<int> members{};   // The oldest first. A member's place here is its `world.rank()`.
  std::int64_t committed = 0;   // The transactions whose results all of them had at the change.
  std::int64_t resized_at = 0;  // The transaction in which ranks have last joined or left.
  int newcomers = 0;            // So many of the last members get their state in that one.

  friend auto operator<=>(const Generation&, const Generation&) = default;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Generation, number, members, committed, resized_at, newcomers)
};

}  // namespace lockstep::detail
