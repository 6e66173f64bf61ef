#include "mutations.h"

#include <algorithm>
#include <array>
#include <limits>

namespace onepass {
namespace {

// Arithmetic on earlier mutations' extremes wraps around.
int64_t any_number(Input& input, int64_t old) {
  const auto bits = static_cast<uint64_t>(old);
  const auto large = static_cast<uint64_t>(input.near_power_of_two(62));
  return static_cast<int64_t>(input.one_of<uint64_t>(
      {0, 1, bits + 1, bits - 1, bits * 2, bits + 8, large, -large, INT64_MAX, uint64_t{1} << 63}));
}

int32_t any_int(Input& input, int32_t old) {
  const auto number = static_cast<int32_t>(any_number(input, old));
  return input.one_of<int32_t>({number, number, input.byte() % 12, -1, INT32_MAX, INT32_MIN});
}

onepass_tensor& any_tensor(Draft& call, Input& input) {
  return *input.element_of(call.tensors).value;
}

// Now and then one past the rank, where the library must not look.
int any_axis(const onepass_tensor& tensor, Input& input) {
  return input.byte() % (std::clamp(tensor.rank, 0, ONEPASS_MAX_RANK - 1) + 1);
}

void change_type(Draft& call, Input& input) {
  int32_t& dtype = any_tensor(call, input).dtype;
  dtype = input.byte() % 4 == 0 ? any_int(input, dtype) : input.byte() % (ONEPASS_INT8 + 1);
}

void change_rank(Draft& call, Input& input) {
  int32_t& rank = any_tensor(call, input).rank;
  rank = any_int(input, rank);
}

void change_size(Draft& call, Input& input) {
  onepass_tensor& tensor = any_tensor(call, input);
  int64_t& size = tensor.shape[any_axis(tensor, input)];
  size = any_number(input, size);
}

void change_stride(Draft& call, Input& input) {
  onepass_tensor& tensor = any_tensor(call, input);
  int64_t& stride = tensor.strides[any_axis(tensor, input)];
  stride = any_number(input, stride);
}

// As in a slice of a wider tensor.
void spread_outer_axes(Draft& call, Input& input) {
  onepass_tensor& tensor = any_tensor(call, input);
  const auto factor = input.one_of<uint64_t>({2, 3, 1 << 16, uint64_t{1} << 32});
  for (int64_t& stride : std::span(tensor.strides).first(any_axis(tensor, input)))
    stride = static_cast<int64_t>(stride * factor);
}

void swap_strides(Draft& call, Input& input) {
  onepass_tensor& tensor = any_tensor(call, input);
  const int axis = any_axis(tensor, input);
  std::swap(tensor.strides[axis], tensor.strides[any_axis(tensor, input)]);
}

void change_address(Draft& call, Input& input) {
  TensorField& tensor = input.element_of(call.tensors);
  tensor.offset = input.one_of({1, 2, 4, 8, 16, 256});
  tensor.is_null = input.byte() % 8 == 0;
}

void share_memory(Draft& call, Input& input) {
  TensorField& tensor = input.element_of(call.tensors);
  const TensorField& other = input.element_of(call.tensors);
  tensor.buffer = other.buffer;
  if (input.byte() % 2 == 0) *tensor.value = *other.value;
}

void change_device(Draft& call, Input& input) {
  onepass_device& device = any_tensor(call, input).device;
  int32_t& field = input.byte() % 2 == 0 ? device.backend : device.index;
  field = any_int(input, field);
}

void change_integer(Draft& call, Input& input) {
  if (call.integers.empty()) return;
  int32_t& value = *input.element_of(call.integers).value;
  value = any_int(input, value);
}

void change_real(Draft& call, Input& input) {
  using Limits = std::numeric_limits<float>;
  if (call.float_array.empty()) return;
  const auto magnitude = input.one_of<float>(
      {0, 1, 1e-20F, Limits::denorm_min(), Limits::max(), Limits::infinity(), Limits::quiet_NaN()});
  const float value = input.byte() % 2 == 0 ? magnitude : -magnitude;
  *input.element_of(call.float_array).value = value;
}

void flip_flag(Draft& call, Input& input) {
  if (call.flags.empty()) return;
  bool& flag = *input.element_of(call.flags).value;
  flag = !flag;
}

// Another release's struct, or a size that is none's.
void change_struct(Draft& call, Input& input) {
  StructField& field = input.element_of(call.structs);
  const size_t room = field.bytes.size();
  const size_t any = input.byte() * room / 255;
  field.struct_size() =
      input.one_of<size_t>({room, room - input.byte() % 64, any, any / 8 * 8, 0, 13, 21, SIZE_MAX});
  field.bytes.back() = input.one_of({std::byte{0}, std::byte{1}});
  field.is_null = input.byte() % 16 == 1;
}

}  // namespace

void mutate(Draft& call, Input& input) {
  static constexpr std::array kMutations{
      change_type,  change_rank,    change_size,  change_stride, spread_outer_axes,
      swap_strides, change_address, share_memory, change_device, change_integer,
      change_real,  flip_flag,      change_struct};
  input.element_of(kMutations)(call, input);
}

}  // namespace onepass
