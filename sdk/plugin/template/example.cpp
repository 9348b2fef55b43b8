// Calls the operation that only this backend has.
#include <iostream>

#include <lockstep/lockstep.hpp>

int main() {
  try {
    lockstep::Env env({.backend = "@NAME@"});
    const lockstep::Operation axpy(env, "@NAME@.axpy");
    const lockstep::Tensor x = lockstep::ones(env, {1000});
    const lockstep::Tensor y = lockstep::ones(env, {1000});
    axpy(lockstep::Type::f32, {y, x, x.elements(), 2.0});
    std::cout << "the sum is " << lockstep::sum(y).item() << "\n";
    env.close();
  } catch (const std::exception& error) {
    std::cerr << "example: " << error.what() << "\n";
    return lockstep::exit_status(error);
  }
}
