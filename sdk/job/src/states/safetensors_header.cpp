#include "states/safetensors_header.hpp"

#include <fmt/format.h>
#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <stdexcept>
#include <utility>

namespace lockstep::detail {
namespace {

// The header is at depth 0, a tensor's fields at 1, a field's value at 2, and its items at 3.
// NOLINTBEGIN(readability-identifier-naming,bugprone-derived-method-shadowing-base-method):
// RapidJSON's names.
class HeaderHandler : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, HeaderHandler> {
 public:
  explicit HeaderHandler(const std::function<void(const HeaderFields&)>& take) : take_(take) {}

  bool Key(const char* text, unsigned size, bool /*is_copy*/) {
    if (depth_ == 1) fields_ = {std::string(text, size)};
    if (depth_ == 2) key_ = {text, size};
    return true;
  }

  bool String(const char* text, unsigned size, bool /*is_copy*/) {
    if (depth_ == 2 && key_ == "dtype") fields_.dtype.emplace(text, size);
    return Default();
  }

  bool Uint(unsigned number) { return Uint64(number); }

  bool Uint64(std::uint64_t number) {
    HeaderFields::Sizes* sizes = list();
    if (depth_ != 3 || sizes == nullptr || !*sizes || (*sizes)->size() == kMostSizes ||
        !std::in_range<std::int64_t>(number))
      return Default();
    (*sizes)->push_back(static_cast<std::int64_t>(number));
    return true;
  }

  bool Default() {
    begin_value();
    return end_value();
  }

  bool StartObject() {
    if (depth_ > 0) begin_value();
    return descend();
  }

  bool StartArray() {
    begin_value();
    if (depth_ == 2 && list() != nullptr) list()->emplace();
    return descend();
  }

  bool EndObject(unsigned /*members*/) { return EndArray(0); }

  bool EndArray(unsigned /*items*/) {
    --depth_;
    return end_value();
  }

 private:
  static constexpr std::size_t kMostSizes = 64;
  static constexpr int kMostDepth = 128;

  HeaderFields::Sizes* list() {
    return key_ == "shape"          ? &fields_.shape
           : key_ == "data_offsets" ? &fields_.data_offsets
                                    : nullptr;
  }

  // Of any value but a size.
  void begin_value() {
    if (depth_ == 0) throw std::invalid_argument("it is no JSON object");
    if (depth_ == 1) key_ = {};
    if (list() != nullptr) list()->reset();
  }

  bool end_value() {
    if (depth_ == 1 && fields_.name != "__metadata__") take_(fields_);
    return true;
  }

  bool descend() {
    if (++depth_ > kMostDepth)
      throw std::invalid_argument(fmt::format("it is nested more than {} deep", kMostDepth));
    return true;
  }

  const std::function<void(const HeaderFields&)>& take_;
  int depth_ = 0;
  HeaderFields fields_;
  std::string_view key_;  // In the text.
};
// NOLINTEND(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)

}  // namespace

void parse_header(std::string& text, const std::function<void(const HeaderFields&)>& take) {
  text.append(4, '\0');  // RapidJSON reads all the bytes that the start of a character announces.
  HeaderHandler handler(take);
  rapidjson::InsituStringStream stream(text.data());
  constexpr unsigned kFlags = rapidjson::kParseInsituFlag | rapidjson::kParseValidateEncodingFlag;
  if (const auto result = rapidjson::Reader().Parse<kFlags>(stream, handler); result.IsError()) {
    throw std::invalid_argument(
        fmt::format("at byte {}: {}", result.Offset(), rapidjson::GetParseError_En(result.Code())));
  }
}

}  // namespace lockstep::detail
