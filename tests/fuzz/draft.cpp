#include "draft.h"

#include <algorithm>
#include <cstring>

namespace onepass {

void* nowhere(size_t buffer, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(((buffer + 1) << 50) + offset);
}

void* Draft::add_struct(std::string_view name, size_t size, const std::byte* pointer) {
  const size_t offset = pointer != nullptr ? pointer - structs.front().bytes.data() : 0;
  structs.push_back({name, std::vector<std::byte>(size + kSpareStructBytes), offset, false});
  structs.back().struct_size() = size;
  return structs.back().bytes.data();
}

void Draft::writes(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
                   bool is_given) {
  field = {.dtype = static_cast<int32_t>(is_given ? dtype : 0),
           .rank = static_cast<int32_t>(shape.size())};
  uint64_t stride = 1;  // It wraps around for shapes that no memory holds.
  for (int axis = field.rank - 1; axis >= 0; --axis) {
    field.shape[axis] = shape[axis];
    field.strides[axis] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  tensors.push_back({{name, &field}, true, tensors.size(), 0, false});
}

void Draft::reads_whole(std::string_view name, onepass_tensor& field, int64_t dtype,
                        const Shape& shape, bool is_given) {
  writes(name, field, dtype, shape, is_given);
  tensors.back().may_be_written = false;
}

void Draft::reads(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
                  bool is_given) {
  reads_whole(name, field, dtype, shape, is_given);
  if (broadcasts_) std::fill_n(field.strides, std::max(field.rank - 1, 0), 0);
}

void Draft::updates(std::string_view name, onepass_tensor& field, int64_t dtype, const Shape& shape,
                    bool is_written, bool is_given) {
  is_written ? writes(name, field, dtype, shape, is_given)
             : reads(name, field, dtype, shape, is_given);
  tensors.back().may_be_written = true;  // A mutation can change the form.
}

void Draft::lay_over_previous() {
  const TensorField& previous = tensors.at(tensors.size() - 2);
  tensors.back().buffer = previous.buffer;
  std::ranges::copy(previous.value->strides, tensors.back().value->strides);
}

bool Draft::may_read(std::string_view name, onepass_tensor& field, int64_t dtype,
                     const Shape& shape) {
  const bool is_given = choose.flag(name);
  reads(name, field, dtype, shape, is_given);
  return is_given;
}

bool Draft::may_write(std::string_view name, onepass_tensor& field, int64_t dtype,
                      const Shape& shape) {
  const bool is_given = choose.flag(name);
  writes(name, field, dtype, shape, is_given);
  return is_given;
}

void Draft::option(std::string_view name, int32_t& field, int64_t value) {
  field = static_cast<int32_t>(value);
  integers.push_back({name, &field});
}

void Draft::option(std::string_view name, float& field, float value) {
  field = value;
  float_array.push_back({name, &field});
}

void Draft::option(std::string_view name, bool& field, bool value) {
  field = value;
  flags.push_back({name, &field});
}

void Draft::move_to(onepass_device device) {
  for (const TensorField& tensor : tensors) tensor.value->device = device;
}

void Draft::place_nowhere() {
  for (const TensorField& tensor : tensors)
    tensor.value->data = tensor.is_null ? nullptr : nowhere(tensor.buffer, tensor.offset);
}

bool Draft::has_field(std::string_view name) const {
  const auto has = [name](const auto& fields) {
    return std::ranges::any_of(fields, [name](const auto& field) { return field.name == name; });
  };
  return has(structs) || has(tensors) || has(integers) || has(float_array) || has(flags);
}

const void* Draft::copy_structs() {
  copies_.clear();
  const void* copy = nullptr;
  // The argument struct comes last, once it points to the copies of the others.
  for (auto each = structs.rbegin(); each != structs.rend(); ++each) {
    const size_t size = std::clamp(each->struct_size(), sizeof(size_t), each->bytes.size());
    copies_.emplace_back(each->bytes.data(), each->bytes.data() + size);
    copy = each->is_null ? nullptr : copies_.back().data();
    if (each->pointer_offset == 0) continue;
    std::memcpy(&structs.front().bytes[each->pointer_offset], static_cast<const void*>(&copy),
                sizeof(copy));
  }
  return copy;
}

onepass_status Draft::query(onepass_needs* needs) { return query_(copy_structs(), needs); }

onepass_status Draft::run(const onepass_context* context) { return run_(copy_structs(), context); }

}  // namespace onepass
