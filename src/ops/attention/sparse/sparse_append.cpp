#include "ops/attention/sparse/sparse_append.h"

#include <algorithm>
#include <array>

#include "onepass/attention.h"
#include "ops/common/entry.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

constexpr std::array kRules{ValueRule{"sparse_append", "slots", "-1 or a row of cache"}};

// A warp must hold the whole row.
RowNorm check_norm(const Tensor& weight, const Tensor& rows, float eps) {
  if (weight && rows.size(-1) > kAppendPieceChannels) {
    reject("rows", concat("at most ", kAppendPieceChannels, " channels with norm_weight"),
           rows.size(-1), ONEPASS_UNSUPPORTED);
  }
  const int width = weight ? weight.checked_width(8, rows.size(-1)) : rows.count(-1);
  return check_row_norm(weight, width, rows.dtype(), eps, /*unit_offset=*/false);
}

class SparseAppend {
 public:
  SparseAppend(const onepass_sparse_append_args& args, Call& call) {
    const Tensor rows = call.required("rows", args.rows);
    const Tensor cache = call.required("cache", args.cache, Access::kWrite);
    slots_ = call.required("slots", args.slots);

    rows.expect_activation_dtype();
    const bool has_heads = rows.rank() != 2;
    if (has_heads) {
      rows.expect_shape({kAny, args.row_format == ONEPASS_ROWS_PLAIN ? kAny : 1, kAny});
    } else {
      rows.expect_shape({kAny, kAny});
    }
    const int width = rows.checked_width(8, kMaxAppendWidth);
    rows.expect_contiguous_rows().expect_countable_rows();
    const onepass_row_format format = check_row_format(args.row_format, rows);
    const int kv_heads = has_heads ? rows.count(1) : 1;
    const PagedRows cache_rows = check_cache(cache, format, rows, kv_heads);
    slots_.expect_index_dtype().expect_shape({rows.size(0)});
    if (args.ue8m0 && format == ONEPASS_ROWS_PLAIN) {
      reject("row_format", "an FP8 format, as ue8m0 is set", "plain rows");
    }
    if (args.ue8m0 && !fp8_layout(format).has_scales())
      reject("row_format", "a format with scales, as ue8m0 is set", "FP8 rows of 512 bytes");

    params_ = {
        .slots = slots_.integers(),
        .padding = PaddingSlot(args.padding_slot, cache_rows.count),
        .rows = rows.strided(),
        .cache = cache_rows,
        .norm = check_norm(call.optional("norm_weight", args.norm_weight), rows, args.norm_eps),
        .kv_heads = Divisor(std::max(kv_heads, 1)),
        .tokens = rows.count(0),
        .width = width,
        .format = format,
        .dtype = rows.dtype(),
        .ue8m0 = args.ue8m0 || format == ONEPASS_ROWS_FP8_584};
    empty_ = rows.empty();
    aligned_ = all_rows_aligned({rows});
  }

  void check_values(const ValueChecker& checker) const {
    if (!empty_) checker.expect_between(slots_, -1, params_.cache.count - 1);
  }

  [[nodiscard]] bool empty() const { return empty_; }
  void run_cpu() const { sparse_append_cpu(params_); }

  [[nodiscard]] SparseAppendPlan plan(const Gpu& gpu) const {
    const bool copies = params_.format == ONEPASS_ROWS_PLAIN;
    const int pieces = ceil_div(params_.width, kAppendPieceChannels);
    const int64_t parts = copies ? int64_t{params_.kv_heads.value()} * pieces : 1;
    const auto launch_for = [&](int tokens) {
      const int warps =
          std::max(ceil_div(tokens, 32 * TokenRun::kSlotsPerThread), TokenRun::kFewestWarps);
      return gpu.accept({.blocks = ceil_div(tokens, warps) * parts, .threads = 32 * warps});
    };
    const int last_tokens = (params_.tokens - 1) % TokenRun::kMostTokens + 1;
    return {.kernel = copies ? SparseAppendKernel::kCopy : SparseAppendKernel::kQuantize,
            .aligned = aligned_,
            .pieces = Divisor(pieces),
            .full_run = params_.tokens > last_tokens ? launch_for(TokenRun::kMostTokens) : Launch{},
            .last_run = launch_for(last_tokens)};
  }

  void run_cuda(const SparseAppendPlan& plan, const onepass_context& context) const {
    SparseAppendParams params = params_;
    params.log = BadValueLog(kRules);
    sparse_append_cuda(params, plan, context.stream);
  }

 private:
  Tensor slots_;
  SparseAppendParams params_{};
  bool empty_ = false;
  bool aligned_ = false;
};

}  // namespace
}  // namespace onepass

onepass_status onepass_sparse_append_query(const onepass_sparse_append_args* args,
                                           onepass_needs* needs) {
  return onepass::query_op<onepass::SparseAppend>("sparse_append", args, needs);
}

onepass_status onepass_sparse_append(const onepass_sparse_append_args* args,
                                     const onepass_context* context) {
  return onepass::run_op<onepass::SparseAppend>("sparse_append", args, context);
}
