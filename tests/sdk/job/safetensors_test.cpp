#include <nlohmann/json.hpp>
#include <sys/resource.h>

#include <cstring>

#include "support/fuzz.hpp"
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

constexpr const char* kOfficial = SOURCE_FOLDER "/tests/data/official.safetensors";

TEST_F(Safetensors, ReadsWhatTheOfficialLibraryWrites) {
  const auto tensors = load_safetensors(env, kOfficial);
  const std::map<std::string, std::pair<Type, Doubles>> expected{
      {"float32", {Type::f32, {-1.5, 0.25, 448}}},
      {"float64", {Type::f64, {-1.5, 0.25, 448}}},
      {"float16", {Type::f16, {-1.5, 0.25, 448}}},
      {"bfloat16", {Type::bf16, {-1.5, 0.25, 448}}},
      {"float8_e4m3fn", {Type::f16, {-1.5, 0.25, 448}}},
      {"float8_e5m2", {Type::f16, {-1.5, 0.25, 448}}},
      {"int8", {Type::i32, {-128, 127}}},
      {"int16", {Type::i32, {-32768, 32767}}},
      {"int32", {Type::i32, {-0x1p31, 0x1p31 - 1}}},
      {"int64", {Type::i64, {-0x1p63, 0x1p63}}},
      {"uint8", {Type::u8, {0, 255}}},
      {"uint16", {Type::i32, {0, 65535}}},
      {"uint32", {Type::i64, {0, 0x1p32 - 1}}},
      {"uint64", {Type::i64, {0, 0x1p63}}},
      {"bool", {Type::u8, {1, 0}}},
      {"subnormal", {Type::f16, {0x1p-9}}},
      {"a \"scalar\" é", {Type::f32, {7}}},
      {"empty", {Type::f32, {}}}};
  ASSERT_EQ(tensors.size(), expected.size());
  for (const auto& [name, look] : expected) {
    EXPECT_EQ(tensors.at(name).type(), look.first) << name;
    EXPECT_EQ(values_in(tensors.at(name)), look.second) << name;
  }
  EXPECT_EQ(tensors.at("empty").shape(), (Shape{2, 0}));
}

TEST_F(Safetensors, ReadsItsOwnInSeveralPieces) {
  const Tensor x = uniform(env, {3, 700'001});
  save_safetensors(path, {{"x", x}});
  EXPECT_TRUE(load_safetensors(env, path).at("x").to_vector() == x.to_vector());
}

std::string file_with(const std::string& header, std::size_t data, std::uint64_t claimed = 0) {
  if (claimed == 0) claimed = header.size();
  return std::string(reinterpret_cast<const char*>(&claimed), 8) + header +
         std::string(data, '\xFF');
}

TEST_F(Safetensors, AFileThatIsNotValidIsRefusedWithTheCause) {
  const auto one = [](const std::string& type, const std::string& shape,
                      const std::string& offsets) {
    return R"({"x": {"dtype": ")" + type + R"(", "shape": )" + shape + R"(, "data_offsets": )" +
           offsets + "}}";
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {"short", "truncated"},
      {file_with("{}", 0, 100'000'001), "100 MB"},
      {file_with("{}", 0, 99), "truncated within its header"},
      {file_with("[]", 0), "no JSON object"},
      {file_with(R"({"x": )" + std::string(100'000, '['), 0), "nested"},
      {file_with("{}", 3), "last 3 bytes"},
      {file_with(one("F32", "[1099511627776]", "[0, 4398046511104]"), 4), "outside the file"},
      {file_with(one("F32", "[1]", "[4, 8]"), 8), "gap"},
      {file_with(one("F32", "[1]", "[-4, 0]"), 4), "data_offsets"},
      {file_with(one("F32", "[2]", "[0, 4]"), 4), "has 4 bytes"},
      {file_with(one("U8", "[4294967296, 4294967296]", "[0, 0]"), 0), "overflows"},
      {file_with(one("U8", "[0, [1]]", "[0, 0]"), 0), "no valid shape"},
      {file_with(R"({"x": 5})", 0), "no valid dtype"},
      {file_with(one("C64", "[1]", "[0, 8]"), 8), "C64"},
      {file_with(one("U64", "[1]", "[0, 8]"), 8), "beyond i64"}};
  for (const auto& [bytes, cause] : cases) {
    write_file(path, bytes);
    EXPECT_ERROR(load_safetensors(env, path), bad_file, path, cause);
  }
  EXPECT_ERROR(load_safetensors(env, folder.path()), bad_file, "not a regular file");
}

TEST_F(Safetensors, LargeHeadersNeedLittleMemory) {
  const auto program = [&] {
    const auto peak_mib = [] {
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss >> 10U;
    };
    std::string header = R"({"x": {"dtype": "U8", "data_offsets": [0, 0], "shape": [)";
    while (header.size() < 30'000'000) header += "0,0,[],{},";
    write_file(path, file_with(header + "0]}}", 0));
    const auto before = peak_mib();
    EXPECT_ERROR(load_safetensors(env, path), bad_file, "no valid shape");
    EXPECT_LT(peak_mib() - before, 60);
    fs::remove_all(folder.path());
  };
  EXPECT_STATUS(in_new_process(program), 0);
}

TEST_F(Safetensors, SurvivesFuzzing) {
  const std::string original = read_file(kOfficial);
  const auto [taken, refused] = fuzz(original, [&](std::string bytes, std::mt19937& random) {
    // Mostly with a size that fits, or the header would seldom be looked at.
    const std::uint64_t size =
        *reinterpret_cast<const std::uint64_t*>(original.data()) + bytes.size() - original.size();
    if (bytes.size() >= 8 && random() % 8 != 0) std::memcpy(bytes.data(), &size, 8);
    write_file(path, bytes);
    for (const auto& [name, x] : load_safetensors(env, path))
      EXPECT_LE(x.buffer().size(), 4 * bytes.size());
  });
  EXPECT_GT(taken, 10);
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace lockstep::test
