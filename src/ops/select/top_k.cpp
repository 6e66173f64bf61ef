#include "ops/select/top_k.h"

#include <algorithm>
#include <array>
#include <bit>

#include "onepass/select.h"
#include "ops/common/entry.h"
#include "runtime/packing.h"

namespace onepass {
namespace {

constexpr auto kRules = std::to_array<ValueRule>({
    {"top_k", "starts", "from 0 to the width of scores"},
    {"top_k", "ends", "from 0 to the width of scores"},
});

class TopK {
 public:
  TopK(const onepass_top_k_args& args, Call& call) {
    const Tensor scores = call.required("scores", args.scores);
    starts_ = call.optional("starts", args.starts);
    ends_ = call.optional("ends", args.ends);
    const Tensor indices = call.required("indices", args.indices, Access::kWrite);

    scores.expect_dtype({ONEPASS_FLOAT32, ONEPASS_FLOAT16, ONEPASS_BFLOAT16})
        .expect_shape({Tensor::kAny, Tensor::kAny})
        .expect_contiguous_rows()
        .expect_bounded_elements();
    if (scores.size(1) > ONEPASS_MAX_CANDIDATES) {
      reject("scores", concat("at most ", int{ONEPASS_MAX_CANDIDATES}, " columns"), scores.size(1),
             ONEPASS_UNSUPPORTED);
    }
    for (const Tensor& bound : {starts_, ends_})
      bound.expect_index_dtype().expect_shape({scores.size(0)});
    indices.expect_dtype({ONEPASS_INT32})
        .expect_shape({scores.size(0), Tensor::kAny})
        .expect_contiguous_rows();

    params_ = {.scores = scores.rows(),
               .indices = indices.rows(),
               .starts = starts_.integers(),
               .ends = ends_.integers(),
               .rows = scores.count(0),
               .columns = scores.count(1),
               .k = indices.count(1),
               .dtype = scores.dtype()};
  }

  void check_values(const ValueChecker& checker) const {
    if (empty()) return;
    for (const Tensor& bound : {starts_, ends_}) checker.expect_between(bound, 0, params_.columns);
  }

  [[nodiscard]] bool empty() const { return params_.rows == 0 || params_.k == 0; }
  void run_cpu() const { top_k_cpu(params_); }

  [[nodiscard]] TopKPlan plan(const Gpu& gpu) const {
    return plan_top_k(params_.rows, params_.columns, gpu);
  }

  void run_cuda(const TopKPlan& plan, const onepass_context& context) const {
    TopKParams params = params_;
    params.log = BadValueLog(kRules);
    top_k_cuda(params, plan, context.stream);
  }

 private:
  Tensor starts_;
  Tensor ends_;
  TopKParams params_{};
};

}  // namespace

TopKPlan plan_top_k(int rows, int columns, const Gpu& gpu) {
  constexpr unsigned kLongRun = 4096;      // Words. More take shared memory from other blocks.
  constexpr unsigned kLongestRun = 16384;  // Whose bitmaps fit in shared memory.
  constexpr unsigned kFewestWords = TopKPlan::kFewestWords;

  const unsigned words = ceil_div(columns, 32);
  unsigned to_fill_gpu =
      std::bit_floor(std::min<unsigned>(gpu.multiprocessors / rows, words / kFewestWords));
  if (const auto size = static_cast<int>(to_fill_gpu);
      rows * size > usable_multiprocessors(gpu, size))
    to_fill_gpu /= 2;
  const unsigned to_fit = std::bit_ceil(ceil_div(words, kLongRun));
  const int least =
      gpu.require_cluster(static_cast<int>(std::bit_ceil(ceil_div(words, kLongestRun))));
  const unsigned blocks =
      std::min<unsigned>(std::max(to_fill_gpu, to_fit), std::max(gpu.largest_cluster, least));
  // A row that starts within a vector can take one more word.
  const unsigned most_words = std::max(ceil_div(words + 1, blocks), kFewestWords);

  // With few blocks, only more threads can hide the trips to memory.
  const bool is_crowded = int64_t{rows} * blocks > int64_t{2} * gpu.multiprocessors;
  const unsigned threads = std::bit_ceil(is_crowded ? most_words / 2 : words / blocks * 4);
  return {.cluster_size = static_cast<int>(blocks),
          .threads = std::clamp<int>(static_cast<int>(threads), TopKPlan::kFewestThreads,
                                     TopKPlan::kMostThreads),
          .most_words = static_cast<int>(most_words)};
}

}  // namespace onepass

onepass_status onepass_top_k_query(const onepass_top_k_args* args, onepass_needs* needs) {
  return onepass::query_op<onepass::TopK>("top_k", args, needs);
}

onepass_status onepass_top_k(const onepass_top_k_args* args, const onepass_context* context) {
  return onepass::run_op<onepass::TopK>("top_k", args, context);
}
