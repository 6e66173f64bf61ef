// Where a row-wise operation writes: rows in the activation type, or FP8 values and their scales.
#pragma once

#include <span>
#include <string_view>

#include "core/call.h"
#include "core/views.h"
#include "math/fp8.h"

namespace onepass {

struct RowOutput {
  Rows values;
  Fp8Scales scales;  // Absent unless the values are FP8.
};

Fp8Options check_fp8_options(const onepass_fp8_options& options, bool by_inverse = false);

// Kernels number the groups of all rows in an int. `name` is the argument to blame.
void check_group_count(std::string_view name, int rows, int width);

// Checks `out` and `scales` for the rows of `input` at the given width.
RowOutput check_row_output(const Tensor& out, const Tensor& scales, const Fp8Options& options,
                           const Tensor& input, int width);

// Whether the GPU can store eight values at a time to `out`.
bool takes_vector_stores(const Tensor& out);

// The CPU's definition of the output step: rounds or quantises one row.
void store_row_cpu(const RowOutput& output, onepass_dtype activation_dtype, int row,
                   std::span<const float> values);

}  // namespace onepass
