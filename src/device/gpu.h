// The properties that plans depend on.
#pragma once

namespace onepass {

// The part of a GPU that a call may use: what its stream has, within onepass_set_gpu_limits. Sizes
// of clusters are powers of two, and count blocks that each fill a multiprocessor.
struct Gpu {
  static constexpr int kLargestCluster = 16;

  int multiprocessors;  // As few as 1.

  // A plan exceeds this only with require_cluster's consent. As small as 1.
  int largest_cluster = kLargestCluster;

  // What the stream has room for, whatever the limits.
  int hardware_cluster = kLargestCluster;

  // For a kernel that cannot work with fewer blocks in a cluster. Returns `blocks`, or throws
  // ONEPASS_UNSUPPORTED if they could not be launched.
  int require_cluster(int blocks) const;

  // This GPU, within the limits that the process has set.
  [[nodiscard]] Gpu limited() const;
};

}  // namespace onepass
