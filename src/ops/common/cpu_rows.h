// The vocabulary of the CPU definitions: rows of floats, and a parallel loop over them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <span>
#include <vector>

#include "math/rounding.h"

namespace onepass {

template <typename T>
std::vector<float> widen(const T* source, int count) {
  std::vector<float> row(count);
  std::transform(source, source + count, row.begin(), [](T value) { return to_float(value); });
  return row;
}

std::vector<float> widen_e4m3(const uint8_t* codes, int count);

template <typename T>
void narrow(std::span<const float> row, T* destination) {
  std::ranges::transform(row, destination, [](float value) { return from_float<T>(value); });
}

template <typename T>
void round_all(std::span<float> row) {
  for (float& value : row) value = round_to<T>(value);
}

// The length is a multiple of 8. The order of the sum is the same on every processor.
float dot(std::span<const float> a, std::span<const float> b);

// sum += factor * row
void add_scaled(std::span<float> sum, float factor, std::span<const float> row);

// Calls body(i) for each i below `count`, on several threads.
template <typename Int, typename Body>
void parallel_for(Int count, Body body) {
  std::exception_ptr failure;  // An exception may not leave an OpenMP region.
#pragma omp parallel for schedule(guided) if (count > 1)
  for (Int i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace onepass
