#include "idx.hpp"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <span>
#include <system_error>

#include <lockstep/error.hpp>

namespace fashion {
namespace {

namespace fs = std::filesystem;

// An IDX file of unsigned bytes. zlib passes a file that is not compressed through.
class IdxFile {
 public:
  IdxFile(fs::path plain, int axes) : path_(std::move(plain)) {
    std::error_code ignored;
    const auto is_there = [&](const std::string& name) {
      return fs::exists(path_.replace_filename(name), ignored) && !fs::is_directory(path_, ignored);
    };
    // Some programs unpack NAME-idx3-ubyte.gz as NAME.idx3-ubyte.
    const std::string usual = path_.filename();
    std::string dotted = usual;
    dotted.at(usual.rfind("-idx")) = '.';
    if (!is_there(usual) && !is_there(usual + ".gz") && !is_there(dotted) &&
        !is_there(dotted + ".gz"))
      path_.replace_filename(usual + ".gz");
    file_.reset(gzopen(path_.c_str(), "rbe"));
    if (!file_ && errno == ENOENT) {
      fail(
          "there is no such file, with or without .gz. Install Debian's dataset-fashion-mnist, or "
          "give --data.");
    }
    if (!file_) fail(std::generic_category().message(errno));
    gzbuffer(file_.get(), kChunk);
    if (read_number() != 0x800 + axes)
      fail(fmt::format("it is not an IDX file of bytes with {} axes", axes));
    for (int axis = 0; axis < axes; ++axis) sizes_.push_back(read_number());
  }

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const std::vector<std::int64_t>& sizes() const { return sizes_; }

  // Returns the first `kept` of the `total` bytes that must be left. Memory grows with what the
  // file really holds, and not with what its header claims.
  std::vector<std::uint8_t> read_rest(std::int64_t total, std::int64_t kept) {
    std::vector<std::uint8_t> bytes;
    bytes.reserve(std::min<std::int64_t>(kept, 64 << 20));
    std::vector<std::uint8_t> chunk(kChunk);
    std::int64_t seen = 0;
    while (const std::int64_t size = read(chunk)) {
      bytes.insert(bytes.end(), chunk.begin(),
                   chunk.begin() + std::clamp<std::int64_t>(kept - seen, 0, size));
      seen += size;
      if (seen > total)
        fail(fmt::format("it holds more than the {} bytes that its header gives", total));
    }
    if (seen < total) fail(fmt::format("it is truncated: {} of {} bytes are there", seen, total));
    return bytes;
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw lockstep::Error(lockstep::ErrorCode::bad_file,
                          fmt::format("cannot use {}: {}", path_.string(), cause));
  }

 private:
  static constexpr unsigned kChunk = 256U << 10U;

  std::int64_t read(std::span<std::uint8_t> into) {
    const int size = gzread(file_.get(), into.data(), static_cast<unsigned>(into.size()));
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_ERRNO) fail(std::generic_category().message(errno));
    if (code == Z_BUF_ERROR) fail("it is truncated: its compressed data ends early");
    if (code != Z_OK) fail("its compressed data is damaged");
    return size;
  }

  std::int64_t read_number() {
    std::array<std::uint8_t, 4> bytes{};
    if (read(bytes) < std::ssize(bytes)) fail("it is truncated within its header");
    std::int64_t number = 0;
    for (const std::uint8_t byte : bytes) number = number * 256 + byte;
    return number;
  }

  fs::path path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_{nullptr, gzclose};
  std::vector<std::int64_t> sizes_;
};

}  // namespace

Samples read_samples(const fs::path& folder, const std::string& split, std::int64_t limit) {
  IdxFile images(folder / (split + "-images-idx3-ubyte"), 3);
  IdxFile labels(folder / (split + "-labels-idx1-ubyte"), 1);
  const std::int64_t count = images.sizes()[0];
  if (images.sizes()[1] != kSide || images.sizes()[2] != kSide) {
    images.fail(fmt::format("its images have {} by {} pixels, not {} by {}", images.sizes()[1],
                            images.sizes()[2], kSide, kSide));
  }
  if (labels.sizes()[0] != count) {
    labels.fail(fmt::format("it has {} labels, but {} has {} images", labels.sizes()[0],
                            images.path().string(), count));
  }
  if (count == 0) images.fail("it has no images");

  const std::int64_t kept = std::min(count, limit);
  Samples samples{images.read_rest(count * kPixels, kept * kPixels),
                  labels.read_rest(count, count)};
  const auto wrong =
      std::ranges::find_if(samples.labels, [](std::uint8_t label) { return label >= kClasses; });
  if (wrong != samples.labels.end()) {
    labels.fail(fmt::format("sample {} has the label {}, but there are {} classes",
                            wrong - samples.labels.begin(), *wrong, kClasses));
  }
  samples.labels.resize(kept);
  return samples;
}

}  // namespace fashion
