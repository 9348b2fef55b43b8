// Feeds a reader seeded mutations of a valid file. FUZZ_ROUNDS makes a longer run.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <random>
#include <string>

#include <lockstep/error.hpp>

namespace lockstep::test {

inline void mutate(std::string& bytes, std::mt19937& random) {
  constexpr std::array<std::string_view, 14> kWords{
      "0",  "-1", "9",  "1e9", "18446744073709551615", "9223372036854775807", "null", "[",
      "{}", "\"", ",0", "U8",  "\xFF\xFF\xFF\xFF",     "\x7F\xFF\xFF\xFF"};
  if (bytes.empty()) return;
  const std::size_t at =
      random() % (random() % 2 == 0 ? bytes.size() : std::min<std::size_t>(bytes.size(), 32));
  const std::string_view word = kWords.at(random() % kWords.size());
  switch (random() % 7) {
    case 0: bytes[at] = static_cast<char>(random()); break;
    case 1: bytes[at] = static_cast<char>(bytes[at] ^ 1 << random() % 8); break;
    case 2: bytes.insert(at, word); break;
    case 3: bytes.replace(at, word.size(), word); break;
    case 4: bytes.erase(at, 1 + random() % 8); break;
    case 5: bytes.insert(at, bytes.substr(random() % bytes.size(), random() % 64)); break;
    default: bytes.resize(random() % 4 == 0 ? at : bytes.size());
  }
}

// The reader must return, or throw ErrorCode::bad_file. Gives how often it did each.
inline std::pair<int, int> fuzz(const std::string& original,
                                const std::function<void(std::string, std::mt19937&)>& read) {
  const char* given = std::getenv("FUZZ_ROUNDS");
  std::mt19937 random(1);
  std::pair<int, int> counts;
  for (int round = given != nullptr ? std::stoi(given) : 3000; round > 0; --round) {
    std::string bytes = original;
    for (auto changes = 1 + random() % 3; changes > 0; --changes) mutate(bytes, random);
    try {
      read(bytes, random);
      ++counts.first;
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::bad_file) << error.what();
      ++counts.second;
    }
  }
  return counts;
}

}  // namespace lockstep::test
