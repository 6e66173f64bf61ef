// The GPUs that plans are tested for.
#pragma once

#include <array>
#include <vector>

#include "runtime/gpu.h"

namespace onepass {

// Three MIG slices, an H20, an H100 PCIe, an H100 SXM or H200, and the whole chip.
inline constexpr std::array kMultiprocessorCounts{16, 26, 60, 78, 114, 132, 144};

// Those, and what green contexts and limits leave of them.
inline std::vector<Gpu> every_gpu() {
  std::vector<Gpu> gpus{{1, 1},  {2, 2},   {3, 2},   {8, 8},   {24, 4},
                        {68, 2}, {104, 8}, {132, 1}, {132, 2}, {132, 4}};
  for (const int multiprocessors : kMultiprocessorCounts) gpus.push_back({multiprocessors});
  return gpus;
}

}  // namespace onepass
