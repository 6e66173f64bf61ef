#include "runtime/diagnosis.h"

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

}  // namespace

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
  if (facts.major != 9 || facts.minor != 0) {
    reject("device", "a Hopper GPU (compute capability 9.0)",
           concat("compute capability ", facts.major, ".", facts.minor), ONEPASS_UNSUPPORTED);
  }
  return facts;
}

void report_cuda_failure(std::string_view action, std::string_view description, Cause cause) {
  throw Error(ONEPASS_CUDA_ERROR,
              concat("could not ", action, ": ", description, "; ", advice_for(cause)));
}

}  // namespace onepass
