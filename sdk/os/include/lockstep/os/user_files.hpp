// The files that a user writes for Lockstep.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace lockstep::os {

// The file of the active conda environment, unless there is none or `as_default`. Empty if the user
// has no config folder.
[[nodiscard]] std::filesystem::path user_config_file(bool as_default);

// As UTF-8, whichever Unicode encoding it was saved in. Nothing if it does not exist. Throws
// std::invalid_argument with the cause, also for more than 1 MiB.
[[nodiscard]] std::optional<std::string> read_text(const std::filesystem::path& file);

}  // namespace lockstep::os
