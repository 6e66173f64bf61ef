// Takes the place of the CUDA runtime, so that calls on "CUDA" tensors are checked and planned
// without a GPU. Device memory is host memory, and any stream but the default is being captured.
#pragma once

#include "runtime/diagnosis.h"
#include "runtime/runtime.h"

namespace onepass {

// An H100, until a test changes it.
struct StandIn {
  Machine machine{.driver = 13000,
                  .toolkit = 13000,
                  .targets = {80, 89, 90, 100, 120},
                  .devices = {nominal_facts(90, 132)}};
  int largest_cluster = Gpu::kLargestCluster;
  int device = 0;  // The current one.

  // Its address serves as a stream that has only this much of the GPU.
  Gpu green_part{.multiprocessors = 16, .largest_cluster = 8, .hardware_cluster = 8};
};

StandIn& stand_in();

}  // namespace onepass
