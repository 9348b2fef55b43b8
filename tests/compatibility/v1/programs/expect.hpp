// Frozen at version 1: never edit this file to follow a change.
//
// How the programs check their results.
#pragma once

#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>

#include <lockstep/error.hpp>

#define EXPECT(...) expect((__VA_ARGS__), #__VA_ARGS__, __LINE__)

inline void expect(bool holds, const char* text, int line) {
  if (!holds) throw std::logic_error("line " + std::to_string(line) + ": not so: " + text);
}

template <class Function>
bool fails_with(lockstep::ErrorCode code, const Function& function) {
  try {
    function();
  } catch (const lockstep::Error& error) {
    return error.code() == code;
  }
  return false;
}

template <class Function>
int status_of(const Function& function) {
  try {
    function();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return lockstep::exit_status(error);
  }
}
