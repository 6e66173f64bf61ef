#include "core/call.h"

#include <span>
#include <string>

#include "core/error.h"
#include "core/overlap.h"

namespace onepass {
namespace {

std::string device_text(onepass_device device) {
  return device.backend == ONEPASS_CPU ? "cpu" : concat("cuda:", device.index);
}

}  // namespace

Tensor Call::required(std::string_view name, const onepass_tensor& raw, Access access) {
  if (raw.dtype == ONEPASS_ABSENT) reject(name, "a tensor", "none");
  return optional(name, raw, access);
}

Tensor Call::optional(std::string_view name, const onepass_tensor& raw, Access access) {
  const Tensor tensor(name, raw);
  if (!tensor) return tensor;
  const auto [backend, index] = raw.device;
  if (backend != ONEPASS_CPU && backend != ONEPASS_CUDA) reject(name, "a onepass_backend", backend);
  entries_.at(size_++) = {.tensor = tensor, .access = access, .in_place_of = {}};
  if (backend != device().backend || (backend == ONEPASS_CUDA && index != device().index)) {
    reject(name, concat("device ", device_text(device()), " like ", entries_[0].tensor.name()),
           device_text(raw.device));
  }
  return tensor;
}

void Call::allow_in_place(const Tensor& output, const Tensor& input) {
  if (!same_view(output, input)) return;
  for (Entry& entry : std::span(entries_).first(size_)) {
    if (entry.tensor.name() == output.name()) entry.in_place_of = input.name();
  }
}

void Call::check_aliasing() const {
  const auto entries = std::span(entries_).first(size_);
  for (const auto& [written, access, in_place_of] : entries) {
    if (access != Access::kWrite) continue;
    if (may_overlap_itself(written)) {
      reject(written.name(), "elements that do not overlap each other",
             concat("shape ", list_text(written.shape()), " with strides ",
                    list_text(written.strides())));
    }
    for (const Entry& entry : entries) {
      const Tensor& other = entry.tensor;
      if (&other == &written || other.name() == in_place_of) continue;
      if (may_overlap(written, other)) {
        reject(written.name(), concat("no overlap with ", other.name(), " at ", other.data()),
               concat("overlapping memory at ", written.data()));
      }
    }
  }
}

}  // namespace onepass
