// Files, variables and conditions around a test.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>

namespace lockstep::test {

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { unsetenv(name_); }

 private:
  const char* name_;
};

std::string read_file(const std::filesystem::path& path);

// Makes its folders too.
void write_file(const std::filesystem::path& path, const std::string& text);

// Waits for a condition that nothing announces. False if a minute passes.
[[nodiscard]] bool eventually(const std::function<bool()>& condition);

}  // namespace lockstep::test
