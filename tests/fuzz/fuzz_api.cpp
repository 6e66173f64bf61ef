// The libFuzzer target: makes a valid call of some operation, mutates it, and holds the library to
// what core.h promises. The sanitizers add that nothing overflows or strays.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <string>

#include "buffers.h"
#include "core/settings.h"
#include "input.h"
#include "mutations.h"
#include "stand_in_runtime.h"
#include "valid_calls.h"

namespace onepass {
namespace {

struct Outcome {
  explicit Outcome(onepass_status result)
      : status(result), message(result == ONEPASS_OK ? "" : onepass_last_error()) {}

  bool operator==(const Outcome&) const = default;

  onepass_status status;
  std::string message;
};

class Trial {
 public:
  explicit Trial(Input& input)
      : op_(valid_calls()[input.byte() % valid_calls().size()]),
        on_gpu_(input.flag("cuda")),
        seed_(input.byte()),
        call_(input) {
    const int capability = input.one_of({90, 80, 86, 100, 120});
    stand_in().machine.devices = {nominal_facts(capability, 1 + input.byte() % 144)};
    onepass_set_gpu_limits(0, input.one_of({0, 1, 2, 4}));
    stand_in().largest_cluster = input.one_of({Gpu::kLargestCluster, 8});
    const int mutations = input.one_of({0, 1, 0, 1, 2, 3, 6});
    op_.write(call_);
    call_.move_to({.backend = on_gpu_ ? ONEPASS_CUDA : ONEPASS_CPU});
    for (int i = 0; i < mutations; ++i) mutate(call_, input);
    is_valid_ = mutations == 0 && !input.has_unusual_size();
  }

  void run() {
    if (is_small(call_)) {
      memory_.emplace(call_, seed_);
    } else {
      call_.place_nowhere();
    }
    onepass_needs needs{.struct_size = sizeof(needs)};
    const Outcome answer(call_.query(&needs));
    require(!memory_ || memory_->is_unchanged(), "the query writes no tensor");
    if (answer.status == ONEPASS_OK) {
      run_accepted(needs);
      return;
    }
    require(!is_valid_, "a valid call is accepted");
    check_refusal(answer);
    require(run_with(needs) == answer, "the run refuses what the query does, in the same words");
    check_refusal(answer);
  }

 private:
  void run_accepted(const onepass_needs& needs) {
    static const bool kChecksValues = is_requested("ONEPASS_CHECK");
    const bool on_cpu = std::ranges::any_of(call_.tensors, [](const TensorField& tensor) {
      return tensor.value->dtype != ONEPASS_ABSENT && tensor.value->device.backend == ONEPASS_CPU;
    });
    require(needs.counter_bytes <= ONEPASS_COUNTER_BYTES, "the counters fit a lent block");
    require(needs.workspace_bytes < size_t{1} << 60, "the workspace's size has not wrapped around");
    if (on_cpu) require(needs.workspace_bytes + needs.counter_bytes == 0, "a CPU needs no scratch");
    if (on_cpu && !memory_) return;

    const Outcome outcome = run_with(needs);
    if (outcome.status != ONEPASS_OK) {
      require((on_cpu || kChecksValues) && outcome.message.find("]: expected") != std::string::npos,
              "the run accepts what the query does, unless it names a bad element");
      check_refusal(outcome);
      return;
    }
    require(!memory_ || memory_->inputs_are_unchanged(), "inputs are not written");
    if (needs.workspace_bytes == 0) return;
    const Outcome cramped = run_with(
        {.workspace_bytes = needs.workspace_bytes - 1, .counter_bytes = needs.counter_bytes});
    require(cramped.message.find(": workspace: ") != std::string::npos,
            "a short workspace is refused");
  }

  // A build without CUDA launches nothing. During a capture, check mode reads no tensor either.
  Outcome run_with(const onepass_needs& scratch) {
    const onepass_context context{.struct_size = sizeof(context),
                                  .stream = memory_ ? nullptr : nowhere(100),
                                  .workspace = nowhere(101),
                                  .workspace_bytes = scratch.workspace_bytes,
                                  .counters = nowhere(102),
                                  .counter_bytes = scratch.counter_bytes};
    return Outcome(call_.run(&context));
  }

  // "<op>: <argument>: expected <this>, got <that>"
  void check_refusal(const Outcome& outcome) const {
    require(outcome.status == ONEPASS_INVALID_ARGUMENT || outcome.status == ONEPASS_UNSUPPORTED,
            "a refusal blames the call");
    require(!memory_ || memory_->is_unchanged(), "a refusal writes nothing");
    std::string_view text = outcome.message;
    require(text.starts_with(std::string(op_.op) + ": "), "the message names the operation");
    text.remove_prefix(op_.op.size() + 2);
    const std::string_view argument = text.substr(0, text.find_first_of(":[-"));
    require(call_.has_field(argument) || argument == "device", "the message names an argument");
    require(text.find(", got ", text.find(": expected ")) != std::string_view::npos,
            "the message says what was expected and what came");
  }

  void require(bool holds, std::string_view promise) const {
    if (holds) return;
    std::cerr << op_.op << " breaks the promise that " << promise
              << ".\nLast error: " << onepass_last_error() << '\n';
    std::abort();
  }

  const ValidCall& op_;
  bool on_gpu_;
  uint32_t seed_;
  Draft call_;
  bool is_valid_ = false;
  std::optional<Memory> memory_;
};

}  // namespace
}  // namespace onepass

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onepass::Input input({data, size});
  onepass::Trial(input).run();
  return 0;
}
