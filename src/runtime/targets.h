// The GPUs that this library was built for, and the kernels that it therefore holds.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "core/error.h"
#include "runtime/gpu.h"

namespace onepass {

// Compute capabilities, as 10 * major + minor, in ascending order. A build without CUDA has none.
inline constexpr std::initializer_list<int> kTargets{ONEPASS_TARGETS};

// Whether the files with this suffix are compiled. cmake/targets.cmake has the same rule.
constexpr bool is_built(Arch suffix) {
  return std::ranges::any_of(kTargets, [suffix](int target) {
    const Arch arch = arch_of(target);
    return suffix == Arch::kSm80 ? arch != Arch::kSm90a : arch >= suffix;
  });
}

// Calls a function that a file with this suffix defines. A build may lack that file, but then it
// admits no GPU whose plans choose it.
template <Arch kSuffix, auto kFunction, typename... Arguments>
void if_built(const Arguments&... arguments) {
  if constexpr (is_built(kSuffix)) {
    kFunction(arguments...);
  } else {
    throw Error(ONEPASS_INTERNAL_ERROR, "the plan chose a kernel that this build lacks");
  }
}

}  // namespace onepass
