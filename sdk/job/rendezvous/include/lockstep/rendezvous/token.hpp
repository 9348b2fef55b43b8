// The secret that the hosts of a job share.
#pragma once

#include <string>

namespace lockstep::detail {

// LOCKSTEP_TOKEN, or else what is in the user's token file, which is made if there is none.
[[nodiscard]] std::string read_token();

// 128 random bits, as text.
[[nodiscard]] std::string random_word();

// The same 128 bits for the same text, as text.
[[nodiscard]] std::string digest_of(const std::string& text);

}  // namespace lockstep::detail
