#pragma once

#include "runtime/diagnosis.h"

namespace onepass {

// Gpu::hardware_cluster of the part of the GPU that `stream` runs on.
int find_largest_cluster(const DeviceFacts& device, void* stream);

}  // namespace onepass
