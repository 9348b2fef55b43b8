// The messages between a rank and the store. Each is a header, a key and a value, and each request
// gets one reply.
//
// A connection serves one join. The store numbers each rank's joins of each group, and a get sees
// only the values of the peer's join with the same number, so programs that run in turn under one
// launcher cannot read each other's. When a connection closes, gets that wait for it fail.
#pragma once

#include <cstdint>

namespace lockstep::detail {

enum class StoreVerb : std::uint32_t {
  join,  // `rank` is the sender's own. The key names a generation and a group. The
         // value is empty unless the sender's process has joined before.
  put,
  get,        // `rank` is the one that puts the key.
  blame,      // Needs no join. `rank` has failed because of the rank whose number the key spells.
  heartbeat,  // Needs no join. The key is 1 if `rank` has progressed, or 0, and then its backend.
  fault,      // Needs no join. The hardware of `rank` is faulty, as the value says.
  call,       // Needs no join. The launcher itself answers the value.
  done,       // A reply, with the value if there is one.
  gone,       // A reply: the value will never come. To a join: the store is an earlier program's.
};

struct StoreHeader {
  StoreVerb verb;
  std::int32_t rank;
  std::uint32_t key_size;
  std::uint32_t value_size;
};

inline constexpr std::uint32_t kMostStoreBytes = 64U << 10U;  // Of a key, and of a value.

}  // namespace lockstep::detail
