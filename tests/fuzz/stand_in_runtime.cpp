#include "stand_in_runtime.h"

#include <algorithm>
#include <cstring>

namespace onepass {

StandIn& stand_in() {
  static StandIn instance;
  return instance;
}

const DeviceFacts& require_gpu(int device) { return usable_device(stand_in().machine, device); }

std::optional<void*> enter_device(int device) {
  require_gpu(device);
  stand_in().device = device;
  return std::nullopt;
}

Gpu describe_gpu(void* stream) {
  if (stream == &stand_in().green_part) return stand_in().green_part;
  const DeviceFacts& facts = require_gpu(current_device());
  return gpu_of(facts, facts.multiprocessors,
                std::min(stand_in().largest_cluster, facts.largest_cluster));
}

void restore_context(void* /*handle*/) noexcept {}
int current_device() { return stand_in().device; }
Context current_context() { return {.id = static_cast<uint64_t>(current_device())}; }
bool is_capturing(void* stream) { return stream != nullptr; }
void* map_to_gpu(void* memory, size_t /*bytes*/) { return memory; }
void* lend_counters(void* /*stream*/) { return nullptr; }

void copy_to_host(void* destination, const void* source, size_t bytes, void* /*stream*/) {
  std::memcpy(destination, source, bytes);
}

}  // namespace onepass
