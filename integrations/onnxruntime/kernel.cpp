#include "kernel.h"

#include <cstdlib>

#include "onepass/attention.h"
#include "translate.h"

namespace onepass::ort {
namespace {

// A bad value that an earlier node or run met on the GPU fails this run, or nobody would hear of
// it.
void check(onepass_status status) {
  if (status == ONEPASS_OK) return;
  const bool blames_inputs =
      status == ONEPASS_INVALID_ARGUMENT || status == ONEPASS_EARLIER_BAD_VALUE;
  throw Ort::Exception(onepass_last_error(), blames_inputs ? ORT_INVALID_ARGUMENT : ORT_FAIL);
}

// Only Hopper has been timed. Elsewhere the wide margin is in a decode step so short that launches,
// and not the cache's bytes, set its time.
bool is_worth_taking(onepass_device device, const Attributes& attributes, const Step& step) {
  constexpr int32_t kHopper = 90;
  constexpr int64_t kMostKeyElements = int64_t{8} << 20;
  int32_t capability = 0;
  check(onepass_compute_capability(device, &capability));
  if (capability == kHopper) return true;
  const int64_t elements = step.batch * attributes.kv_heads * step.total_length * step.head_size;
  return step.tokens == 1 && elements <= kMostKeyElements;
}

bool is_asked_to_take_all() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing here writes the environment.
  const char* const setting = std::getenv("ONEPASS_ORT");
  return setting != nullptr && std::string_view(setting) == "all";
}

void run_on_cuda(OrtKernelContext* context, const OrtMemoryInfo* memory,
                 const onepass_gqa_args& args, const onepass_needs& needs) {
  const Ort::Allocator allocator = Ort::KernelContext(context).GetAllocator(*memory);
  Ort::MemoryAllocation workspace =
      borrow_scratch(context, memory, allocator, needs.workspace_bytes);
  onepass_context where = {.struct_size = sizeof(where),
                           .stream = needs.stream,
                           .workspace = workspace.get(),
                           .workspace_bytes = workspace.size()};
  if (needs.counter_bytes > 0) {
    check(onepass_stream_counters(args.q.device, where.stream, &where.counters));
    where.counter_bytes = ONEPASS_COUNTER_BYTES;
  }
  check(onepass_gqa(&args, &where));
}

}  // namespace

Kernel::Kernel(const Variant& variant, Ort::ConstKernelInfo info, int release)
    : variant_(variant),
      name_(info.GetNodeName()),
      attributes_(info),
      built_in_(variant, info, release),
      takes_all_(is_asked_to_take_all()) {}

void Kernel::run(OrtKernelContext* context) {
  const Step step(Ort::KernelContext(context), attributes_);
  if (const char* obstacle = find_obstacle(variant_, attributes_, step)) {
    delegate(context, step, obstacle);
    return;
  }
  const onepass_gqa_args args = translate(variant_, attributes_, step);
  onepass_needs needs = {.struct_size = sizeof(needs)};
  if (variant_.on_cuda) needs.stream = Ort::KernelContext(context).GetGPUComputeStream();
  if (onepass_gqa_query(&args, &needs) != ONEPASS_OK) {
    delegate(context, step, onepass_last_error());
    return;
  }
  if (variant_.on_cuda && !takes_all_ && built_in_.exists() &&
      !is_worth_taking(args.q.device, attributes_, step)) {
    // This is routine, so it does not use up the node's one warning.
    constexpr std::string_view kReason =
        "not known to be faster on this GPU; ONEPASS_ORT=all takes it";
    log(context, ORT_LOGGING_LEVEL_VERBOSE, "the built-in kernel", kReason);
    built_in_.run(context, step, kReason);
    return;
  }
  if (variant_.on_cuda) {
    run_on_cuda(context, step.inputs[kQuery].GetTensorMemoryInfo(), args, needs);
  } else {
    check(onepass_gqa(&args, nullptr));
  }
  log(context, ORT_LOGGING_LEVEL_VERBOSE,
      variant_.on_cuda ? "onepass on CUDA" : "onepass on the CPU");
}

void Kernel::delegate(OrtKernelContext* context, const Step& step, std::string_view reason) {
  // On a GPU, whoever registered the library expects its speed.
  const bool warns = variant_.on_cuda && !has_warned_.test_and_set();
  log(context, warns ? ORT_LOGGING_LEVEL_WARNING : ORT_LOGGING_LEVEL_VERBOSE, "the built-in kernel",
      reason);
  built_in_.run(context, step, reason);
}

void Kernel::log(OrtKernelContext* context, OrtLoggingLevel level, std::string_view route,
                 std::string_view reason) const {
  const Ort::Logger logger = Ort::KernelContext(context).GetLogger();
  if (level < logger.GetLoggingSeverityLevel()) return;
  std::string message = "onepass: node '" + name_ + "' goes to " + std::string(route);
  if (!reason.empty()) message.append(": ").append(reason);
  ORT_CXX_LOG(logger, level, message.c_str());
}

}  // namespace onepass::ort
