// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int hipRuntimeGetVersion(int* version) {
  *version = 70000000;
  return 0;
}
