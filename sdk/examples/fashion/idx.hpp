// Reads images and labels in the IDX format of MNIST.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace fashion {

inline constexpr std::int64_t kSide = 28;
inline constexpr std::int64_t kPixels = kSide * kSide;
inline constexpr std::int64_t kClasses = 10;

struct Samples {
  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> labels;
};

// The first `limit` samples of SPLIT-images-idx3-ubyte and SPLIT-labels-idx1-ubyte, each with or
// without .gz. Both files are checked to their ends, and an error names the one at fault.
[[nodiscard]] Samples read_samples(const std::filesystem::path& folder, const std::string& split,
                                   std::int64_t limit);

}  // namespace fashion
