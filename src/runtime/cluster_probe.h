#pragma once

namespace onepass {

// Gpu::hardware_cluster of the part of the GPU that `stream` runs on.
int find_largest_cluster(void* stream);

}  // namespace onepass
