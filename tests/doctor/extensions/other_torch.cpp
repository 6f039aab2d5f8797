// Needs a function that no torch exports, as a library does that was built for another release.

namespace c10 {
int removed_in_this_release(int value);
}  // namespace c10

int call_into_torch() {
  return c10::removed_in_this_release(1);
}
