// What plans know of a GPU, and the launches that it accepts.
#pragma once

#include <algorithm>
#include <cstdint>

namespace onepass {

// The instructions that a kernel needs, as its file's suffix says. Each level has all of those
// before it.
enum class Arch : uint8_t { kSm80, kSm90, kSm90a };

// Of a compute capability, as 10 * major + minor. A GPU runs only code of its own major version,
// since the library holds no PTX, and Hopper's is always built as sm_90a.
constexpr Arch arch_of(int capability) {
  if (capability == 90) return Arch::kSm90a;
  return capability > 90 ? Arch::kSm90 : Arch::kSm80;
}

// Blocks lie along x, the one grid axis that is not limited to 65,535.
struct LaunchShape {
  Arch arch = Arch::kSm80;
  int64_t blocks = 0;
  int threads = 0;
  int thread_rows = 1;  // A block's size along y.
  int cluster_size = 1;
  int shared_bytes = 0;  // The dynamic part.

  // Dependent launch even while its switch is off. The previous kernel must be of the same call, so
  // that the call's first one waits for all of the caller's work.
  bool overlaps_previous = false;

  // A busy multiprocessor cannot turn L1 into shared memory, so a next kernel that needs much of
  // that only starts early if this one has done so.
  bool makes_room_for_next = false;
};

// A shape that a Gpu has accepted. Kernels are launched in no other, and plans make them, so a run
// cannot refuse what its query accepted.
class Launch {
 public:
  Launch() = default;  // For a kernel that the plan does not use.

  explicit operator bool() const { return shape_.blocks > 0; }
  [[nodiscard]] const LaunchShape& shape() const { return shape_; }
  [[nodiscard]] bool may_start_early() const { return may_start_early_; }

  // For a persistent kernel, whose planned grid is an upper bound. It keeps at least one cluster.
  [[nodiscard]] Launch shrunk_to(int resident_clusters) const {
    Launch shrunk = *this;
    const int64_t resident_blocks = int64_t{std::max(resident_clusters, 1)} * shape_.cluster_size;
    shrunk.shape_.blocks = std::min(shape_.blocks, resident_blocks);
    return shrunk;
  }

 private:
  friend struct Gpu;

  Launch(const LaunchShape& shape, bool may_start_early)
      : shape_(shape), may_start_early_(may_start_early) {}

  LaunchShape shape_;
  bool may_start_early_ = false;
};

// The part of a GPU that a call may use: what its stream has, within onepass_set_gpu_limits. Plans
// ask for these capabilities, and never for a model's name. The defaults are Hopper's.
struct Gpu {
  static constexpr int kLargestCluster = 16;

  int multiprocessors;  // As few as 1.

  // A power of two, in blocks that each fill a multiprocessor; 1 if there are no clusters. A plan
  // exceeds it only with require_cluster's consent.
  int largest_cluster = kLargestCluster;

  // What the stream has room for, whatever the limits.
  int hardware_cluster = kLargestCluster;

  Arch arch = Arch::kSm90a;
  int block_shared_bytes = 227 << 10;
  int multiprocessor_shared_bytes = 228 << 10;

  // For a kernel that cannot work with fewer blocks in a cluster. Returns `blocks`, or throws
  // ONEPASS_UNSUPPORTED if they could not be launched.
  int require_cluster(int blocks) const;

  // Throws ONEPASS_UNSUPPORTED unless the shape is within this GPU's capabilities.
  [[nodiscard]] Launch accept(const LaunchShape& shape) const;

  // This GPU, within the limits that the process has set.
  [[nodiscard]] Gpu limited() const;
};

}  // namespace onepass
