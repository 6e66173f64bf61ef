#include "runtime/diagnosis.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/error.h"

namespace onepass {
namespace {

std::string_view advice_for(Cause cause) {
  switch (cause) {
    case Cause::kKernelFault:
      return "a kernel failed earlier in this process, which has to be restarted. To find it, set "
             "CUDA_LAUNCH_BLOCKING=1 or run under compute-sanitizer";
    case Cause::kOutOfMemory:
      return "free some GPU memory, which loading a kernel needs too";
    case Cause::kStream:
      return "check that the stream still exists, and belongs to the tensors' device";
    case Cause::kCapture:
      return "end the graph capture, and look for an earlier call that it does not allow";
    case Cause::kDriver:
      return "check that nvidia-smi works, and reboot if the driver was just updated";
    case Cause::kOther:
      break;
  }
  return "set CUDA_LOG_FILE=stderr to see the driver's reason";
}

std::string dotted(int capability) { return concat(capability / 10, ".", capability % 10); }

// Machine code runs on its own minor version and on later ones.
bool runs_on(int target, int capability) {
  return target / 10 == capability / 10 && target <= capability;
}

struct Chip {
  int capability;
  int shared_kibibytes;  // Of a multiprocessor. A block can have all but one of them.
  int largest_cluster;
};

constexpr std::array<Chip, 8> kChips{{{80, 164, 1},
                                      {86, 100, 1},
                                      {89, 100, 1},
                                      {90, 228, 16},
                                      {100, 228, 16},
                                      {103, 228, 16},
                                      {120, 100, 8},
                                      {121, 100, 8}}};

}  // namespace

DeviceFacts nominal_facts(int capability, int multiprocessors) {
  const auto* chip = std::ranges::find(kChips, capability, &Chip::capability);
  if (chip == kChips.end()) reject("capability", "a known one", capability);
  return {.capability = capability,
          .multiprocessors = multiprocessors,
          .block_shared_bytes = (chip->shared_kibibytes - 1) << 10,
          .multiprocessor_shared_bytes = chip->shared_kibibytes << 10,
          .largest_cluster = chip->largest_cluster};
}

int largest_cluster_of(int capability) {
  constexpr int kPortableCluster = 8;
  const auto* chip = std::ranges::find(kChips, capability, &Chip::capability);
  if (chip != kChips.end()) return chip->largest_cluster;
  return capability >= 90 ? kPortableCluster : 1;
}

Gpu gpu_of(const DeviceFacts& device, int multiprocessors, int largest_cluster) {
  return {.multiprocessors = multiprocessors,
          .largest_cluster = largest_cluster,
          .hardware_cluster = largest_cluster,
          .arch = arch_of(device.capability),
          .block_shared_bytes = device.block_shared_bytes,
          .multiprocessor_shared_bytes = device.multiprocessor_shared_bytes};
}

void simulate(Machine& machine, bool is_simulated_library, std::string_view setting) {
  constexpr std::string_view kName = "ONEPASS_SIMULATE";
  if (!is_simulated_library) {
    if (!setting.empty())
      reject(kName, "a library from `make simulated`", "an ordinary one", ONEPASS_UNSUPPORTED);
    return;
  }
  const auto* chip = std::ranges::find(
      kChips, setting, [](const Chip& each) { return std::to_string(each.capability); });
  if (chip == kChips.end()) {
    reject(kName, "the compute capability to simulate, such as 86", concat('"', setting, '"'),
           ONEPASS_UNSUPPORTED);
  }
  // Ada would accept the code of sm_80, but its own has other instructions.
  if (chip->capability == 89 && std::ranges::count(machine.targets, 89) == 0)
    reject(kName, "a library from `make simulated SIMULATED=89`", "another", ONEPASS_UNSUPPORTED);
  for (DeviceFacts& device : machine.devices) {
    if (device.capability != 90) {
      reject(kName, "only Hopper GPUs", concat("compute capability ", dotted(device.capability)),
             ONEPASS_UNSUPPORTED);
    }
    device = nominal_facts(chip->capability, device.multiprocessors);
  }
}

const DeviceFacts& usable_device(const Machine& machine, int device) {
  if (machine.driver == 0) throw Error(ONEPASS_UNSUPPORTED, "no NVIDIA driver is installed");
  if (!machine.has_recent_driver()) {
    reject("driver", concat("one for CUDA ", machine.toolkit / 1000, " or later"),
           concat("one for CUDA ", machine.driver / 1000, ".", machine.driver % 1000 / 10),
           ONEPASS_UNSUPPORTED);
  }
  if (machine.devices.empty())
    throw Error(ONEPASS_UNSUPPORTED, "no GPU is visible; check CUDA_VISIBLE_DEVICES");
  if (device < 0 || device >= std::ssize(machine.devices))
    reject("device", concat("an index below ", machine.devices.size()), device);

  const DeviceFacts& facts = machine.devices[device];
  const int capability = facts.capability;
  if (capability < 80) {
    reject("device", "compute capability 8.0 (Ampere) or later", dotted(capability),
           ONEPASS_UNSUPPORTED);
  }
  if (std::ranges::none_of(machine.targets, [&](int each) { return runs_on(each, capability); })) {
    throw Error(ONEPASS_UNSUPPORTED,
                concat("this build has no kernels for compute capability ", dotted(capability),
                       "; rebuild with ONEPASS_CUDA_ARCHS=", capability));
  }
  return facts;
}

void report_cuda_failure(std::string_view action, std::string_view description, Cause cause) {
  throw Error(ONEPASS_CUDA_ERROR,
              concat("could not ", action, ": ", description, "; ", advice_for(cause)));
}

}  // namespace onepass
