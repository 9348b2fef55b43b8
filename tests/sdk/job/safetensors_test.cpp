#include <nlohmann/json.hpp>
#include <sys/resource.h>

#include <csignal>
#include <cstring>

#include "support/ranks.hpp"
#include "support/surroundings.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

class Safetensors : public WithEnv {
 protected:
  const TemporaryFolder folder;
  const std::string path = folder / "model.safetensors";
};

TEST_F(Safetensors, HoldsEveryTypeAlignedAndAnyNameAsText) {
  const std::string odd = "a \"b\"\\\n{é}";
  std::map<std::string, Tensor> tensors{{odd, make({7, 8, 9}, Type::u8)},
                                        {"empty", zeros(env, {0, 2})}};
  for (const Type type : kTypes) tensors.emplace(to_string(type), ones(env, {1, 3}, type));
  save_safetensors(path, tensors);

  const std::string file = read_file(path);
  std::uint64_t size = 0;
  std::memcpy(&size, file.data(), sizeof(size));
  const auto header = nlohmann::json::parse(file.substr(8, size));
  ASSERT_EQ(header.size(), tensors.size());
  std::size_t bytes = 0;
  for (const auto& [name, x] : tensors) {
    const std::size_t begin = header.at(name).at("data_offsets").at(0);
    EXPECT_EQ((8 + size + begin) % size_of(x.type()), 0);
    std::string expected(x.buffer().size(), '\0');
    env.read(std::as_writable_bytes(std::span(expected)), x.buffer());
    EXPECT_EQ(file.substr(8 + size + begin, expected.size()), expected) << name;
    bytes += expected.size();
  }
  EXPECT_EQ(file.size(), 8 + size + bytes);
  EXPECT_EQ(header.at("bf16").at("dtype"), "BF16");
  EXPECT_EQ(header.at("empty").at("shape"), nlohmann::json({0, 2}));
}

TEST_F(Safetensors, AFailedTensorLeavesTheEarlierFile) {
  write_file(path, "earlier");
  const Tensor x = zeros(env, {2});
  env.submit("broken", writes(x), [](auto) { throw std::runtime_error("no luck"); });
  EXPECT_ERROR(save_safetensors(path, {{"x", x}}), failed, "broken");
  EXPECT_EQ(read_file(path), "earlier");
}

TEST_F(Safetensors, AFailedWriteLeavesTheEarlierFileAndNoOther) {
  const auto save = [&] {
    write_file(path, "earlier");
    const Tensor x = zeros(env, {100'000});
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{50'000, 50'000};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    EXPECT_ERROR(save_safetensors(path, {{"x", x}}), bad_file, path, "too large");
    EXPECT_EQ(read_file(path), "earlier");
    EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
    fs::remove_all(folder.path());
  };
  EXPECT_STATUS(in_new_process(save), 0);
}

TEST_F(Safetensors, APathOrANameThatCannotWorkIsNamed) {
  EXPECT_ERROR(check_can_save(folder / "missing/model"), bad_file, "missing/model", "No such");
  EXPECT_ERROR(check_can_save(folder.path()), bad_file, "not a regular file");
  EXPECT_ERROR(save_safetensors(path, {{"\xFF", make({1})}}), invalid_argument, "UTF-8");
  check_can_save(path);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST_F(Safetensors, GoesThroughASymbolicLink) {
  write_file(folder / "real", "earlier");
  fs::create_symlink("real", path);
  save_safetensors(path, {{"x", make({1})}});
  EXPECT_TRUE(fs::is_symlink(path));
  EXPECT_TRUE(has_all(read_file(folder / "real"), {"data_offsets"}));
}

}  // namespace
}  // namespace lockstep::test
