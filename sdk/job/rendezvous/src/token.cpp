#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include <lockstep/error.hpp>
#include <lockstep/os/text.hpp>
#include <lockstep/rendezvous/token.hpp>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using Word = std::array<unsigned char, 16>;

Error unusable(const fs::path& file, std::string_view why) {
  return {ErrorCode::invalid_setting,
          fmt::format("LOCKSTEP_TOKEN is not set, and the token file {} {}", file.string(), why)};
}

// Several hosts may try at once in one home folder. One link wins, and the file is whole by then.
void make_file(const fs::path& file) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  const std::string draft = fmt::format("{}.{}", file.string(), random_word());
  const std::string text = random_word() + random_word() + "\n";
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  const bool is_there =
      descriptor >= 0 && write(descriptor, text.data(), text.size()) == std::ssize(text) &&
      fsync(descriptor) == 0 && (link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST);
  const int cause = errno;
  close(descriptor);
  unlink(draft.c_str());
  if (!is_there) throw unusable(file, "cannot be made: " + std::generic_category().message(cause));
}

}  // namespace

std::string read_token() {
  if (std::string token = os::variable("LOCKSTEP_TOKEN"); !token.empty()) return token;
  // Not under XDG_CONFIG_HOME, which is often a folder of one host alone.
  const fs::path file = fs::path(os::variable("HOME")) / ".config/lockstep/token";
  if (file.is_relative()) throw unusable(file, "needs a home folder");
  struct stat status{};
  if (stat(file.c_str(), &status) != 0) make_file(file);
  if (stat(file.c_str(), &status) != 0 || status.st_uid != geteuid() ||
      (status.st_mode & 077U) != 0)
    throw unusable(file, "must be yours, and closed to all others: chmod 600");
  std::string token;
  std::getline(std::ifstream(file), token);
  if (os::trimmed(token).empty()) throw unusable(file, "is empty");
  return os::trimmed(token);
}

std::string random_word() {
  Word word{};
  if (getentropy(word.data(), word.size()) != 0)
    throw Error(ErrorCode::failed, "Linux gives no random bytes");
  return fmt::format("{:02x}", fmt::join(word, ""));
}

std::string digest_of(const std::string& text) {
  std::array<unsigned char, crypto_hash_sha256_BYTES> hash{};
  crypto_hash_sha256(hash.data(), reinterpret_cast<const unsigned char*>(text.data()), text.size());
  return fmt::format("{:02x}", fmt::join(hash.begin(), hash.begin() + sizeof(Word), ""));
}

}  // namespace lockstep::detail
