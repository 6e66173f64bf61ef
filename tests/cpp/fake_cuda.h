// Takes the place of CUDA's runtime and driver, on a machine with two H100s. It models contexts and
// streams as their documentation describes them, and runs nothing.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <set>

namespace onepass {

// Unique for the life of the process.
uint64_t next_id();

// Its address is its handle, so assigning a new one destroys a context and reuses the handle.
struct FakeContext {
  int device = 0;
  bool is_green = false;
  int multiprocessors = 132;
  int largest_cluster = 16;
  uint64_t id = next_id();
  uint64_t default_stream = next_id();
  bool is_destroyed = false;
  std::set<const void*> large_kernels;  // Those whose limits have been lifted.
  std::set<void*> pinned;
};

// Likewise.
struct FakeStream {
  FakeContext* context;
  uint64_t id = next_id();
  uint64_t capture = 0;  // Most questions about a stream fail while this is set.
};

struct FakeCuda {
  std::array<FakeContext, 2> primary{{{.device = 0}, {.device = 1}}};
  std::set<int> devices_in_use;    // Those whose primary context has been created.
  FakeContext* current = nullptr;  // Tests have one thread.
};

FakeCuda& fake_cuda();

}  // namespace onepass
