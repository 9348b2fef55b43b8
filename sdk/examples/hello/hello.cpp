// Each rank squares a matrix, and the ranks add up their results.
#include <iostream>

#include <lockstep/lockstep.hpp>

int main() {
  try {
    lockstep::Env env;
    const auto world = lockstep::join(env);
    const auto x = lockstep::ones(env, {256, 256});  // Every call returns at once.
    const auto y = lockstep::relu(lockstep::matmul(x, x));
    world.all_reduce(y);  // Runs after relu, because both write y.
    env.submit("halve", updates(y), [](std::span<float> values) {
      for (float& value : values) value /= 2;
    });
    const float peak = lockstep::max(y).item();  // Waits for what this value needs.
    if (world.rank() == 0) std::cout << world.size() << " ranks: " << peak << "\n";
    env.close();
  } catch (const std::exception& error) {
    std::cerr << "hello: " << error.what() << "\n";
    return lockstep::exit_status(error);
  }
}
