// What the target that is being compiled has. Only the instruction wrappers ask, to choose between
// an instruction and its fallback.
#pragma once

namespace onepass {

#ifdef __CUDA_ARCH__
constexpr int kCompiledFor = __CUDA_ARCH__ / 10;
#else
constexpr int kCompiledFor = 0;  // The host's pass, which generates no device code.
#endif

constexpr bool kHasXorSign = kCompiledFor >= 86;
constexpr bool kHasFp8 = kCompiledFor >= 89;  // Conversions, and products in mma.sync.
constexpr bool kHasSm90 = kCompiledFor >= 90;

}  // namespace onepass
