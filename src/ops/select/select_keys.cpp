#include "ops/select/select_keys.h"

#include <bit>
#include <optional>

#include "core/formats.h"
#include "onepass/select.h"
#include "ops/common/entry.h"
#include "ops/common/row_output.h"
#include "runtime/packing.h"
#include "runtime/targets.h"

namespace onepass {
namespace {

constexpr auto kRules = select_rules("select_keys");

class SelectKeys {
 public:
  SelectKeys(const onepass_select_keys_args& args, Call& call)
      : q_(call.required("q", args.q)), batch_(args, call, q_, 2, Access::kRead) {
    params_.requests = batch_.requests();
    params_.cache = batch_.cache();
    check_queries(args, call);
    check_lists(args, call);
    check_row_mapping(args, call);
  }

  // Which entries of row_table count depends on the scores, so the backends check those.
  void check_values(const ValueChecker& checker) const {
    batch_.check_pages(checker, batch_.read_requests(checker), [&](const Request& request) {
      const int pools = params_.requests.pools_at(request.length - 1);
      return pools > params_.k ? 0 : pools;  // With no choice to make, no key is read.
    });
  }

  [[nodiscard]] bool empty() const { return params_.requests.tokens() == 0; }
  void run_cpu() const { select_keys_cpu(params_); }

  [[nodiscard]] SelectKeysPlan plan(const Gpu& gpu) const { return plan_select_keys(params_, gpu); }

  void run_cuda(const SelectKeysPlan& plan, const onepass_context& context) const {
    SelectKeysParams params = params_;
    params.log = BadValueLog(kRules);
    if (plan.few_tokens) {
      if_built<Suffix::kSm90a, select_few_tokens_cuda>(params, plan, context);
      return;
    }
    if (plan.many_tokens) {
      plan.scorer == KeyScorer::kWgmma
          ? if_built<Suffix::kSm90a, select_many_tokens_cuda>(params, plan, context)
          : if_built<Suffix::kSm80, select_many_tokens_mma_cuda>(params, plan, context);
      return;
    }
    const int tokens = params.requests.tokens();
    for (int first = 0; first < tokens; first += plan.chunk_tokens) {
      const ScoreChunk chunk{.scores = static_cast<float*>(context.workspace),
                             .pitch = plan.pitch,
                             .first_token = first,
                             .end_token = first + std::min(plan.chunk_tokens, tokens - first)};
      if (plan.pitch > 0) {
        plan.scorer == KeyScorer::kWgmma
            ? if_built<Suffix::kSm90a, score_keys_cuda>(params, plan, chunk, context.stream)
            : if_built<Suffix::kSm80, score_keys_mma_cuda>(params, plan, chunk, context.stream);
      }
      plan.list_method == SelectMethod::kParts
          ? if_built<Suffix::kSm80, list_keys_in_parts_cuda>(params, plan, chunk, context)
          : list_keys_cuda(params, plan, chunk, context.stream);
    }
  }

 private:
  void check_queries(const onepass_select_keys_args& args, Call& call) {
    const Tensor weights = call.required("weights", args.weights);
    if (params_.cache.is_fp8()) {
      q_.expect_dtype({ONEPASS_FLOAT8_E4M3, ONEPASS_FLOAT16, ONEPASS_BFLOAT16});
    } else {
      q_.expect_dtype({params_.cache.dtype});
    }
    params_.heads = q_.count(-2);
    if (params_.heads == 0 || params_.heads > kMaxIndexHeads)
      reject("q", concat("1 to ", kMaxIndexHeads, " heads"), params_.heads);
    weights.expect_dtype({ONEPASS_FLOAT32, ONEPASS_FLOAT16, ONEPASS_BFLOAT16})
        .expect_shape(batch_.shape_with({params_.heads}))
        .expect_contiguous_rows();

    const int bytes = element_bytes(q_.dtype());
    params_.q = batch_.by_token(q_);
    params_.q.stride *= bytes;
    params_.q.gap *= bytes;
    params_.head_stride = q_.stride(-2) * bytes;
    params_.q_dtype = q_.dtype();
    params_.weights = batch_.by_token(weights);
    params_.weight_dtype = weights.dtype();
    params_.fp8 = check_fp8_options(args.fp8);
    params_.hadamard = args.hadamard;
    if (args.hadamard && q_.dtype() == params_.cache.dtype) {
      reject("hadamard", "false, since q has the cache's type and is not quantised here", "true");
    }
  }

  void check_lists(const onepass_select_keys_args& args, Call& call) {
    const Tensor indices = call.required("indices", args.indices, Access::kWrite);
    const Tensor counts = call.optional("counts", args.counts, Access::kWrite);
    if (args.k < 1 || args.k > ONEPASS_MAX_CANDIDATES)
      reject("k", concat("1 to ", int{ONEPASS_MAX_CANDIDATES}), args.k);
    if (args.listing < ONEPASS_LIST_POOLS || args.listing > ONEPASS_LIST_TOKENS_AND_TAIL)
      reject("listing", "an onepass_listing", args.listing);

    const int each = args.listing == ONEPASS_LIST_POOLS ? 1 : params_.requests.pool_size.value();
    params_.k = args.k;
    params_.pool_entries = Divisor(each);
    params_.lists_tail = args.listing == ONEPASS_LIST_TOKENS_AND_TAIL;
    params_.width = args.k * each + (params_.lists_tail ? each - 1 : 0);
    indices.expect_dtype({ONEPASS_INT32})
        .expect_shape(batch_.shape_with({params_.width}))
        .expect_contiguous_rows();
    counts.expect_dtype({ONEPASS_INT32}).expect_shape(batch_.shape_with({}));
    params_.indices = batch_.by_token(indices);
    params_.counts = batch_.by_token(counts);
  }

  void check_row_mapping(const onepass_select_keys_args& args, Call& call) {
    const Tensor offsets = call.optional("row_offsets", args.row_offsets);
    const Tensor table = call.optional("row_table", args.row_table);
    const int requests = params_.requests.count();
    params_.row_offsets = offsets.expect_index_dtype().expect_shape({requests}).integers();
    if (table ? args.row_page_size < 1 : args.row_page_size != 0) {
      reject("row_page_size",
             table ? "at least 1, since row_table is given" : "0 without row_table",
             args.row_page_size);
    }
    params_.row_table = check_page_table(table, requests, std::max(args.row_page_size, 1));
  }

  Tensor q_;
  IndexedBatch batch_;
  SelectKeysParams params_{};
};

// Returns nothing if the call needs one of the other kernels.
std::optional<LaunchShape> few_tokens_shape(const SelectKeysParams& params, int pitch,
                                            const Gpu& gpu) {
  using Kernel = FewTokensSelection;
  constexpr int kAlwaysFew = 32;
  constexpr int kLargestCluster = 8;
  constexpr int kLongestRow = 1 << 19;  // A longer one is selected faster by the larger clusters.
  constexpr int kLeastClusters = 4;     // For each token, so that equal shares waste few blocks.
  constexpr int kBlockKeys = Kernel::kThreads / 128 * SelectKeysPlan::kTileKeys;  // At least.
  if (gpu.arch != Arch::kSm90a) return {};
  const int tokens = params.requests.tokens();
  const int shared_bytes = Kernel::memory_bytes(params.cache.is_fp8());
  const int room = gpu.multiprocessor_shared_bytes / shared_bytes * gpu.multiprocessors;
  if (tokens > std::min(Kernel::kMaxTokens, room) || params.heads > Kernel::kMaxHeads) return {};
  // The other kernels read a request's keys once for several of its tokens.
  if (tokens > std::max(kAlwaysFew, 2 * params.requests.count())) return {};

  if (pitch > kLongestRow) return {};
  const int useful = ceil_div(pitch, kBlockKeys);  // For each token.
  const auto cluster = static_cast<int>(
      std::bit_floor<unsigned>(std::clamp(std::min(room / (kLeastClusters * tokens), useful), 1,
                                          std::min(kLargestCluster, gpu.largest_cluster))));
  if (RadixSelectPlan::memory_bytes(RadixSelectPlan::block_words(pitch, cluster)) >
      Kernel::kKeyBytes)
    return {};
  // With very few tokens, a block for each multiprocessor has all their keys in flight at once.
  const int usable = usable_multiprocessors(gpu, cluster);
  const int blocks = tokens <= 2 ? usable : room / gpu.multiprocessors * usable;
  const int clusters = std::clamp(blocks / cluster, tokens, tokens * ceil_div(useful, cluster));
  return LaunchShape{.arch = Arch::kSm90a,
                     .blocks = int64_t{clusters} * cluster,
                     .threads = Kernel::kThreads,
                     .cluster_size = cluster,
                     .shared_bytes = shared_bytes};
}

GroupShape group_shape(const SelectKeysParams& params, KeyScorer scorer) {
  constexpr unsigned kLeastHeads = 32;
  const auto heads = static_cast<int>(std::bit_ceil(std::max<unsigned>(params.heads, kLeastHeads)));
  const bool quantizes = params.q_dtype != params.cache.dtype;
  const int warp_queries = ceil_div(WarpScoring::kWarpHeads, heads);
  return {.queries = Divisor(scorer == KeyScorer::kWgmma
                                 ? SelectKeysPlan::kBlockHeads / heads
                                 : WarpScoring::kThreads / kWarpSize * warp_queries),
          .lane_bits = std::countr_zero(heads / kLeastHeads),
          .set_up_cost = quantizes ? 12 : 3};
}

// A block for each multiprocessor.
LaunchShape scorer_shape(const SelectKeysParams& params, const Gpu& gpu) {
  const bool is_fp8 = params.cache.is_fp8();
  if (gpu.arch == Arch::kSm90a) {
    return {.arch = Arch::kSm90a,
            .blocks = gpu.multiprocessors,
            .threads = SelectKeysPlan::kScoreThreads,
            .shared_bytes = SelectKeysPlan::score_memory_bytes(is_fp8)};
  }
  return {.blocks = gpu.multiprocessors,
          .threads = WarpScoring::kThreads,
          .shared_bytes = WarpScoring::memory_bytes(is_fp8)};
}

// Turns a plan for chunks into one for a single launch.
void plan_many_tokens(const SelectKeysParams& params, const Gpu& gpu, SelectKeysPlan& plan) {
  using Kernel = ManyTokensSelection;
  LaunchShape shape = scorer_shape(params, gpu);
  const auto selection = WarpSelectPlan::for_best(params.k);
  const int warps =
      std::min((gpu.block_shared_bytes - Kernel::kReservedBytes) / selection.memory_bytes(),
               shape.threads / kWarpSize);
  plan.workspace_bytes = std::min(sizeof(float) * params.requests.tokens() * plan.pitch,
                                  SelectKeysPlan::kMaxWorkspaceBytes);
  plan.counter_bytes = 2 * sizeof(uint32_t);  // For the PhaseQueue.
  plan.many = {.selection = selection,
               .warps = warps,
               .room = static_cast<int>(plan.workspace_bytes / sizeof(float))};
  shape.shared_bytes =
      std::max(shape.shared_bytes, Kernel::kReservedBytes + warps * selection.memory_bytes());
  plan.many_tokens = gpu.accept(shape);
}

// The second kernel of each chunk.
void plan_lists(const SelectKeysParams& params, const Gpu& gpu, SelectKeysPlan& plan) {
  const int rows = plan.chunk_tokens;
  const auto plan_launches = [&](const auto& selection) {
    const auto lists_of = [&](int tokens) {
      LaunchShape shape = selection.shape(tokens);
      shape.overlaps_previous = plan.pitch > 0;
      return gpu.accept(shape);
    };
    plan.lists = lists_of(rows);
    plan.last_lists = lists_of((params.requests.tokens() - 1) % rows + 1);
  };
  const size_t room = SelectKeysPlan::kMaxWorkspaceBytes - plan.chunk_bytes();
  const auto parts = plan_part_select(rows, plan.pitch, params.k, room, gpu);
  plan.list_method = parts ? SelectMethod::kParts : SelectMethod::kRadix;
  if (!parts) {
    plan_launches(plan_radix_select(rows, plan.pitch, gpu));
    return;
  }
  plan_launches(*parts);
  plan.part_selection = *parts;
  plan.workspace_bytes += parts->workspace_bytes(rows);
  plan.counter_bytes = parts->counter_bytes(rows);
}

}  // namespace

SelectKeysPlan plan_select_keys(const SelectKeysParams& params, const Gpu& gpu) {
  const int capacity = params.cache.capacity;
  const int tokens = params.requests.tokens();
  SelectKeysPlan plan{.scorer = gpu.arch == Arch::kSm90a ? KeyScorer::kWgmma : KeyScorer::kMma,
                      .chunk_tokens = tokens};
  if (capacity > params.k && params.requests.count() > 0) {
    plan.pitch = round_up(capacity, SelectKeysPlan::kTileKeys);
    plan.groups = group_shape(params, plan.scorer);
    const int group = plan.groups.queries.value();
    const size_t row_bytes = plan.pitch * sizeof(float);
    const auto max_tokens =
        static_cast<int>(SelectKeysPlan::kMaxWorkspaceBytes / row_bytes) / group * group;
    const int chunks = ceil_div(plan.chunk_tokens, max_tokens);
    plan.chunk_tokens =
        std::min(round_up(ceil_div(plan.chunk_tokens, chunks), group), plan.chunk_tokens);
    plan.workspace_bytes = plan.chunk_bytes();

    if (const auto shape = few_tokens_shape(params, plan.pitch, gpu); shape && chunks == 1) {
      plan.few_tokens = gpu.accept(*shape);
      plan.counter_bytes = tokens * sizeof(uint32_t);
      return plan;
    }

    // With fewer tokens, a whole block makes a list sooner than a team of warps does. Several
    // chunks would each cost two launches, however short the requests are.
    constexpr int kLeastTokens = 5;  // For each multiprocessor.
    const bool has_many_tokens = tokens >= kLeastTokens * gpu.multiprocessors;
    if (params.k <= WarpSelectPlan::kMaxK && (has_many_tokens || chunks > 1)) {
      plan_many_tokens(params, gpu, plan);
      return plan;
    }

    const int64_t tiles = int64_t{plan.chunk_tokens} * plan.pitch / SelectKeysPlan::kTileKeys;
    LaunchShape scores = scorer_shape(params, gpu);
    scores.blocks = std::min(scores.blocks, tiles);
    plan.first_scores = gpu.accept(scores);
    scores.overlaps_previous = true;
    plan.later_scores = gpu.accept(scores);
  }

  plan_lists(params, gpu, plan);
  return plan;
}

}  // namespace onepass

onepass_status onepass_select_keys_query(const onepass_select_keys_args* args,
                                         onepass_needs* needs) {
  return onepass::query_op<onepass::SelectKeys>("select_keys", args, needs);
}

onepass_status onepass_select_keys(const onepass_select_keys_args* args,
                                   const onepass_context* context) {
  return onepass::run_op<onepass::SelectKeys>("select_keys", args, context);
}
