// A lock-free set of the window's slots: one bit each.
//
// Protocol. A thread that inserts a slot publishes the node in it; the thread whose atomic step
// clears the bit owns the node. All steps are sequentially consistent, as the doorbell and the
// workers' hand-over need. Unlike a queue, a set lets a waiter take only the slots that it wants.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace lockstep::detail {

// How many instructions may be pending.
inline constexpr std::size_t kSlots = 1024;
inline constexpr std::size_t kSlotWords = kSlots / 64;

// A set of slots that one thread owns.
struct SlotMask {
  std::array<std::uint64_t, kSlotWords> words{};

  static constexpr std::uint64_t bit(std::size_t slot) { return std::uint64_t{1} << (slot % 64); }

  static constexpr SlotMask all() {
    SlotMask mask;
    mask.words.fill(~std::uint64_t{0});
    return mask;
  }

  [[nodiscard]] bool contains(std::size_t slot) const {
    return (words[slot / 64] & bit(slot)) != 0;
  }
  void insert(std::size_t slot) { words[slot / 64] |= bit(slot); }
  void erase(std::size_t slot) { words[slot / 64] &= ~bit(slot); }
};

inline constexpr SlotMask kAllSlots = SlotMask::all();

// The first slot at or after `from`, going round, for which word(index) has a bit.
template <class Word>
std::optional<std::size_t> first_slot(std::size_t from, const Word& word) {
  for (std::size_t step = 0; step <= kSlotWords; ++step) {
    const std::size_t index = (from / 64 + step) % kSlotWords;
    const std::uint64_t bits = word(index) & ~std::uint64_t{0} << (step == 0 ? from % 64 : 0);
    if (bits != 0) return index * 64 + static_cast<std::size_t>(std::countr_zero(bits));
  }
  return std::nullopt;
}

class SlotSet {
 public:
  void insert(std::size_t slot) noexcept { words_[slot / 64].fetch_or(SlotMask::bit(slot)); }

  [[nodiscard]] bool any(const SlotMask& among = kAllSlots) const noexcept {
    std::uint64_t bits = 0;
#pragma GCC unroll 16
    for (std::size_t index = 0; index < kSlotWords; ++index)
      bits |= words_[index].load() & among.words[index];
    return bits != 0;
  }

  [[nodiscard]] bool contains(std::size_t slot) const noexcept {
    return (words_[slot / 64].load() & SlotMask::bit(slot)) != 0;
  }

  // Takes the first slot of `among` at or after `from`, going round.
  [[nodiscard]] std::optional<std::size_t> take(std::size_t from,
                                                const SlotMask& among = kAllSlots) noexcept {
    while (const auto slot = find(from, among)) {
      const std::uint64_t bit = SlotMask::bit(*slot);
      if ((words_[*slot / 64].fetch_and(~bit) & bit) != 0) return slot;
    }
    return std::nullopt;
  }

  // For a set that only one thread at a time takes from.
  [[nodiscard]] std::uint64_t word(std::size_t index) const noexcept {
    return words_[index].load();
  }
  void erase(std::size_t index, std::uint64_t bits) noexcept { words_[index].fetch_and(~bits); }

 private:
  [[nodiscard]] std::optional<std::size_t> find(std::size_t from,
                                                const SlotMask& among) const noexcept {
    return first_slot(from,
                      [&](std::size_t index) { return words_[index].load() & among.words[index]; });
  }

  alignas(64) std::array<std::atomic<std::uint64_t>, kSlotWords> words_{};
};

}  // namespace lockstep::detail
