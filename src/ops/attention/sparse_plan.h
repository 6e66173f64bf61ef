// Which kernels run a call of sparse_attention, and how.
#pragma once

#include <cstddef>

#include "ops/attention/few_rows_plan.h"
#include "ops/attention/sparse_attention.h"

namespace onepass {

struct SparsePlan {
  FewRowsPlan few_rows;
  size_t workspace_bytes;
  size_t counter_bytes;
};

SparsePlan plan_sparse_attention(const SparseAttentionParams& params, const Gpu& gpu);
void sparse_attention_cuda(const SparseAttentionParams& params, const SparsePlan& plan,
                           const onepass_context& context);

}  // namespace onepass
