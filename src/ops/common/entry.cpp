#include "ops/common/entry.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace onepass {
namespace {

// Far above any real struct, so a larger size is an uninitialised one.
constexpr size_t kMaxStructSize = 1 << 16;

size_t checked_struct_size(const char* name, const void* theirs, size_t least) {
  if (theirs == nullptr) reject(name, "a struct", "null");
  size_t size = 0;
  std::memcpy(&size, theirs, sizeof(size));
  // Any other multiple could cut a field in two, such as a pointer.
  if (size < least || size > kMaxStructSize || size % alignof(size_t) != 0) {
    reject(concat(name, "->struct_size"), "the size of the struct", size);
  }
  return size;
}

void check_buffer(const char* name, const void* data, size_t size, size_t needed,
                  std::string_view hint) {
  if (needed == 0) return;
  if (data == nullptr || size < needed) {
    reject(name, concat("the ", needed, " bytes that the query asks for", hint),
           data == nullptr ? "null" : concat(size));
  }
  if (reinterpret_cast<uintptr_t>(data) % 16 != 0) reject(name, "16-byte alignment", data);
}

}  // namespace

void read_versioned(const char* name, const void* theirs, void* ours, size_t our_size) {
  const size_t size = checked_struct_size(name, theirs, sizeof(size_t));
  const size_t shared = std::min(size, our_size);
  std::memcpy(ours, theirs, shared);
  const auto newer_fields = std::span(static_cast<const uint8_t*>(theirs), size).subspan(shared);
  if (std::ranges::any_of(newer_fields, [](uint8_t byte) { return byte != 0; })) {
    reject(name, concat("only the fields of onepass ", onepass_version()),
           "newer ones that are set", ONEPASS_UNSUPPORTED);
  }
}

void* read_stream(const onepass_needs* theirs) {
  constexpr size_t kOffset = offsetof(onepass_needs, stream);
  return checked_struct_size("needs", theirs, kOffset) > kOffset ? theirs->stream : nullptr;
}

void write_needs(const onepass_needs& ours, onepass_needs* theirs) {
  checked_struct_size("needs", theirs, offsetof(onepass_needs, stream));
  theirs->workspace_bytes = ours.workspace_bytes;
  theirs->counter_bytes = ours.counter_bytes;
}

void check_scratch(const onepass_needs& needs, const onepass_context& context) {
  // A query about the default stream holds for most others, so the mistake can go unnoticed.
  const std::string_view hint =
      context.stream != nullptr ? " when needs->stream is the call's stream" : "";
  check_buffer("workspace", context.workspace, context.workspace_bytes, needs.workspace_bytes,
               hint);
  check_buffer("counters", context.counters, context.counter_bytes, needs.counter_bytes, hint);
}

}  // namespace onepass
