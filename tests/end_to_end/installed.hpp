// A tree that has been installed, and then moved.
#pragma once

#include "end_to_end/fashion.hpp"

namespace lockstep::test {

class Installed : public testing::Test {
 protected:
  void SetUp() override {
    const Outcome install =
        run({CMAKE_PROGRAM, "--install", BUILD_FOLDER, "--prefix", folder / "first"});
    ASSERT_EQ(install.status, 0) << install;
    std::filesystem::rename(folder / "first", tree);
  }

  // Builds a project into `build`.
  void build_project(const std::string& source) const {
    EXPECT_STATUS(run({CMAKE_PROGRAM, "-S", source, "-B", build, "-GNinja",
                       "-DCMAKE_PREFIX_PATH=" + tree.string()}),
                  0);
    EXPECT_STATUS(run({CMAKE_PROGRAM, "--build", build}), 0);
  }

  const TemporaryFolder folder;
  const std::filesystem::path tree = folder / "moved tree";
  const std::filesystem::path build = folder / "build";
  const std::string command = tree / "bin/lockstep";
};

}  // namespace lockstep::test
