// The number formats of tensor elements, and dispatch from a run-time type or flag to a template.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "onepass/core.h"

namespace onepass {

// Storage only; math/rounding.h converts.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
struct Float8 {  // e4m3
  uint8_t bits;
};
struct Float4Pair {  // Two e2m1 codes.
  uint8_t bits;
};

template <typename T>
inline constexpr onepass_dtype kDtypeOf =
    std::is_same_v<T, Float16> ? ONEPASS_FLOAT16 : ONEPASS_BFLOAT16;

constexpr int element_bytes(onepass_dtype dtype) {
  switch (dtype) {
    case ONEPASS_INT64:
      return 8;
    case ONEPASS_FLOAT32:
    case ONEPASS_INT32:
      return 4;
    case ONEPASS_FLOAT16:
    case ONEPASS_BFLOAT16:
      return 2;
    default:
      return 1;
  }
}

constexpr std::string_view dtype_name(onepass_dtype dtype) {
  switch (dtype) {
    case ONEPASS_FLOAT32:
      return "float32";
    case ONEPASS_FLOAT16:
      return "float16";
    case ONEPASS_BFLOAT16:
      return "bfloat16";
    case ONEPASS_FLOAT8_E4M3:
      return "float8_e4m3fn";
    case ONEPASS_INT32:
      return "int32";
    case ONEPASS_INT64:
      return "int64";
    case ONEPASS_BOOL:
      return "bool";
    case ONEPASS_UINT8:
      return "uint8";
    case ONEPASS_INT8:
      return "int8";
    default:
      return "no type";
  }
}

// Calls body<T>() with the storage type of a 16-bit `dtype`.
template <typename Body>
void with_activation_type(onepass_dtype dtype, Body body) {
  if (dtype == ONEPASS_FLOAT16) {
    body.template operator()<Float16>();
  } else {
    body.template operator()<BFloat16>();
  }
}

// The same for a `dtype` that may also be float32.
template <typename Body>
void with_real_type(onepass_dtype dtype, Body body) {
  if (dtype == ONEPASS_FLOAT32) {
    body.template operator()<float>();
  } else {
    with_activation_type(dtype, body);
  }
}

// Calls body<kValue>() with the one of kValues that equals `value`.
template <auto... kValues, typename Value, typename Body>
void with_constant(Value value, Body body) {
  ((value == kValues ? body.template operator()<kValues>() : void()), ...);
}

}  // namespace onepass
