// The GPUs that this library was built for, and the kernels that it therefore holds.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "core/error.h"
#include "runtime/gpu.h"

namespace onepass {

// Compute capabilities, as 10 * major + minor, in ascending order. A build without CUDA has none.
inline constexpr std::initializer_list<int> kTargets{ONEPASS_TARGETS};

// The ends of the names of files that only some targets have. cmake/targets.cmake has the same
// rule.
enum class Suffix : uint8_t { kSm8x, kSm80, kSm90, kSm90a };

constexpr bool is_built_for(Suffix suffix, Arch arch) {
  switch (suffix) {
    case Suffix::kSm8x:
      return arch == Arch::kSm80;
    case Suffix::kSm80:
      return arch != Arch::kSm90a;
    case Suffix::kSm90:
      return arch != Arch::kSm80;
    case Suffix::kSm90a:
      return arch == Arch::kSm90a;
  }
  return false;
}

constexpr bool is_built(Suffix suffix) {
  return std::ranges::any_of(
      kTargets, [suffix](int target) { return is_built_for(suffix, arch_of(target)); });
}

// Calls a function that a file with this suffix defines. A build may lack that file, but then it
// admits no GPU whose plans choose it.
template <Suffix kSuffix, auto kFunction, typename... Arguments>
void if_built(const Arguments&... arguments) {
  if constexpr (is_built(kSuffix)) {
    kFunction(arguments...);
  } else {
    throw Error(ONEPASS_INTERNAL_ERROR, "the plan chose a kernel that this build lacks");
  }
}

}  // namespace onepass
