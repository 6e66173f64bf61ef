// What a kernel may take of the GPU. A `kernel` is the address of a __global__ function.
#pragma once

#include <compare>

namespace onepass {

// Lifts the default limits on shared memory and cluster size, once for each kernel and context.
void allow_large_launches(const void* kernel);

struct ClusterShape {
  int blocks;
  int threads;       // Of a block.
  int shared_bytes;  // Likewise.

  auto operator<=>(const ClusterShape&) const = default;
};

struct Occupancy {
  // That the stream's part of the GPU runs at once; 0 if none fits. This depends on how its
  // multiprocessors are grouped, which no attribute tells.
  int clusters;
  int blocks_per_multiprocessor;
};

// For a GPU with clusters. Safe during capture.
Occupancy occupancy(const void* kernel, const ClusterShape& shape, void* stream);

}  // namespace onepass
