// A tensor argument under its name, with the checks that an operation can ask of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "core/views.h"
#include "onepass/core.h"

namespace onepass {

// Counts of rows, tokens and keys fit in an int with room to round up; offsets are 64-bit.
inline constexpr int64_t kMaxCount = int64_t{1} << 30;

// Every `expect_` method throws an Error that names the argument and both values. On an absent
// optional tensor it does nothing.
class Tensor {
 public:
  // In an expected shape: any size up to kMaxCount.
  static constexpr int64_t kAny = -1;

  Tensor() = default;
  Tensor(std::string_view name, const onepass_tensor& raw);

  explicit operator bool() const { return dtype() != ONEPASS_ABSENT; }

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] void* data() const { return *this ? raw_->data : nullptr; }
  [[nodiscard]] onepass_dtype dtype() const { return static_cast<onepass_dtype>(raw_->dtype); }
  [[nodiscard]] onepass_device device() const { return raw_->device; }
  [[nodiscard]] int rank() const { return *this ? raw_->rank : 0; }

  // Negative axes count from the end.
  [[nodiscard]] int64_t size(int axis) const { return raw_->shape[wrap(axis)]; }
  [[nodiscard]] std::span<const int64_t> shape() const { return {raw_->shape, axes()}; }
  [[nodiscard]] std::span<const int64_t> strides() const { return {raw_->strides, axes()}; }

  // 0 if the tensor is empty, since its address may be null and must not be stepped from.
  [[nodiscard]] int64_t stride(int axis) const { return empty_ ? 0 : raw_->strides[wrap(axis)]; }

  // True for an absent tensor too.
  [[nodiscard]] bool empty() const { return empty_; }

  // The size of an axis that has been checked against kMaxCount.
  [[nodiscard]] int count(int axis) const { return static_cast<int>(size(axis)); }

  // The product of all axes but the last, checked against kMaxCount.
  [[nodiscard]] int row_count() const;

  // Elements from the first one to just past the last.
  [[nodiscard]] int64_t extent() const;

  [[nodiscard]] bool rows_aligned_to(int bytes) const;

  const Tensor& expect_dtype(std::initializer_list<onepass_dtype> allowed) const;
  const Tensor& expect_activation_dtype() const;
  const Tensor& expect_index_dtype() const;
  const Tensor& expect_shape(std::span<const int64_t> expected) const;
  const Tensor& expect_shape(std::initializer_list<int64_t> expected) const;

  // The shape of `like`, with its last axis replaced by `width`.
  const Tensor& expect_rows_like(const Tensor& like, int64_t width) const;

  // At most kMaxCount rows.
  const Tensor& expect_countable_rows() const;

  // For an input that sizes a grid, and whose span says nothing since its rows may repeat.
  const Tensor& expect_bounded_elements() const;

  const Tensor& expect_contiguous() const;
  const Tensor& expect_contiguous_rows() const;
  const Tensor& expect_rows_aligned_to(int bytes) const;

  // Checks that there is a last axis and that it is a positive multiple of `multiple`; returns it.
  [[nodiscard]] int checked_width(int multiple, int64_t most = kMaxCount) const;

  [[nodiscard]] Rows rows() const;
  [[nodiscard]] Rows collapse_first(int axis_count) const;  // As if the others were one row.
  [[nodiscard]] Strided strided() const;
  [[nodiscard]] Strided byte_strided() const;
  [[nodiscard]] Integers integers() const;
  [[nodiscard]] FloatArray float_array() const { return {data(), dtype()}; }

 private:
  static constexpr onepass_tensor kAbsent{};

  [[nodiscard]] int wrap(int axis) const { return axis < 0 ? std::max(axis + rank(), 0) : axis; }
  [[nodiscard]] size_t axes() const { return static_cast<size_t>(rank()); }

  std::string_view name_;
  const onepass_tensor* raw_ = &kAbsent;
  bool empty_ = true;
};

// Whether the GPU can access the rows of all these tensors 16 bytes at a time.
bool all_rows_aligned(std::initializer_list<Tensor> tensors);

// "[2, 3]", with kAny as "*".
std::string list_text(std::span<const int64_t> values);

}  // namespace onepass
