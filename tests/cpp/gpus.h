// The GPUs that plans are tested for.
#pragma once

#include <array>
#include <vector>

#include "runtime/diagnosis.h"

namespace onepass {

// Three MIG slices, an H20, an H100 PCIe, an H100 SXM or H200, and the whole chip.
inline constexpr std::array kMultiprocessorCounts{16, 26, 60, 78, 114, 132, 144};

// Those, and what green contexts and limits leave of them.
inline std::vector<Gpu> every_hopper() {
  std::vector<Gpu> gpus{{1, 1},  {2, 2},   {3, 2},   {8, 8},   {24, 4},
                        {68, 2}, {104, 8}, {132, 1}, {132, 2}, {132, 4}};
  for (const int multiprocessors : kMultiprocessorCounts) gpus.push_back({multiprocessors});
  return gpus;
}

// A slice of an A100 and a whole one; an RTX 3050 and a 3090; an L4 and an L40S; a B200 and a B300;
// an RTX PRO 6000 and a DGX Spark.
inline std::vector<DeviceFacts> other_devices() {
  return {nominal_facts(80, 14),   nominal_facts(80, 108),  nominal_facts(86, 20),
          nominal_facts(86, 82),   nominal_facts(89, 58),   nominal_facts(89, 142),
          nominal_facts(100, 148), nominal_facts(103, 160), nominal_facts(120, 188),
          nominal_facts(121, 48)};
}

// Those, each whole and as a single multiprocessor, after the Hoppers.
inline std::vector<Gpu> every_gpu() {
  std::vector<Gpu> gpus = every_hopper();
  for (const DeviceFacts& device : other_devices()) {
    gpus.push_back(gpu_of(device, device.multiprocessors, device.largest_cluster));
    gpus.push_back(gpus.back());
    gpus.back().multiprocessors = gpus.back().largest_cluster = 1;
  }
  return gpus;
}

}  // namespace onepass
