#include <zlib.h>

#include <algorithm>

#include "fashion/idx.hpp"
#include "support/fuzz.hpp"
#include "support/surroundings.hpp"

namespace lockstep::test {
namespace {

TEST(IdxReader, SurvivesFuzzing) {
  const TemporaryFolder folder;
  const std::string images_path = folder / "x-images-idx3-ubyte";
  const std::string labels_path = folder / "x-labels-idx1-ubyte";
  const std::string images = std::string("\0\0\x08\x03\0\0\0\x02\0\0\0\x1C\0\0\0\x1C", 16) +
                             std::string(2 * fashion::kPixels, '\x07');
  const std::string labels("\0\0\x08\x01\0\0\0\x02\x03\x09", 10);
  gzFile packed = gzopen(images_path.c_str(), "wb");
  gzwrite(packed, images.data(), static_cast<unsigned>(images.size()));
  gzclose(packed);

  const std::vector<std::pair<std::string, std::string>> targets{
      {images_path, read_file(images_path)}, {images_path, images}, {labels_path, labels}};
  for (const auto& target : targets) {
    write_file(images_path, images);
    write_file(labels_path, labels);
    const auto [taken, refused] = fuzz(target.second, [&](const std::string& bytes, std::mt19937&) {
      write_file(target.first, bytes);
      const fashion::Samples samples = fashion::read_samples(folder.path(), "x", 100);
      EXPECT_EQ(samples.pixels.size(), samples.labels.size() * fashion::kPixels);
      EXPECT_LT(std::ranges::max(samples.labels), fashion::kClasses);
    });
    EXPECT_GT(taken, 10);
    EXPECT_GT(refused, 1000);
  }
}

}  // namespace
}  // namespace lockstep::test
