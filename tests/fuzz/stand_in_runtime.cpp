#include "stand_in_runtime.h"

#include <cstring>

namespace onepass {

StandIn& stand_in() {
  static StandIn instance;
  return instance;
}

void require_gpu(int device) { usable_device(stand_in().machine, device); }

Gpu describe_gpu(int device) {
  return usable_gpu(usable_device(stand_in().machine, device), stand_in().largest_cluster);
}

int current_device() { return 0; }
int exchange_current_device(int device) { return device; }
void restore_current_device(int /*device*/) noexcept {}
bool is_capturing(void* stream) { return stream != nullptr; }
void* map_to_gpus(void* memory, size_t /*bytes*/) { return memory; }
void* lend_counters(int /*device*/, void* /*stream*/) { return nullptr; }

void copy_to_host(void* destination, const void* source, size_t bytes, void* /*stream*/) {
  std::memcpy(destination, source, bytes);
}

}  // namespace onepass
