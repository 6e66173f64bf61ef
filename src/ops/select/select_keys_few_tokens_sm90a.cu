// select_keys in one launch, for the tokens of a decode step.
//
// The clusters are dealt to the tokens by their lengths, which only the device knows. A token's
// warpgroups take its tiles of 64 keys in turn, each through a ring of stages of its own, and store
// the scores to the workspace. The last of its clusters to finish makes the list.
//
// The products and the order of their sums are those of select_keys_scores, and so are the bits.
//
//   Barrier               Arrive and wait       Completes when
//   named, twice          warps with tokens     with several: they have summed tiles, or clusters
//   __syncthreads         all warps             the cluster has its token
//   __syncthreads         all warps             the query is in shared memory
//   named, a warpgroup    its warps             a tile has arrived, and the one before is done with
//   sync_cluster          the cluster           its scores are stored
//   sync_cluster, twice   the cluster           with several clusters: all know whether it is last
//
// Those of the radix select follow.
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "device/async_copy.cuh"
#include "device/counters.cuh"
#include "device/launch.cuh"
#include "device/swizzle.cuh"
#include "device/tma_sm90.cuh"
#include "device/wgmma_sm90a.cuh"
#include "ops/select/index_operands.cuh"
#include "ops/select/key_copier.cuh"
#include "ops/select/radix_select.cuh"
#include "ops/select/register_select.cuh"
#include "ops/select/token_list.cuh"

namespace onepass {
namespace {

constexpr int kThreads = FewTokensSelection::kThreads;
constexpr int kWarpgroups = kThreads / kWarpgroupSize;
constexpr int kHeads = FewTokensSelection::kMaxHeads;
constexpr int kPassHeads = 32;  // That one product covers.
constexpr int kLaneHeads = kPassHeads / 4;
constexpr int kTileKeys = SelectKeysPlan::kTileKeys;
constexpr int kWarpKeys = kTileKeys / kWarpgroupWarps;
constexpr int kHeadLanes = 8;
static_assert(kHeads * kHeadLanes == kThreads);

// ---- Dealing the clusters -----------------------------------------------------------------------

// A cluster's token, and its place among that token's clusters. With none, `clusters` is 0.
struct Share {
  SelectedList list;
  int token;
  int index;
  int clusters;
};

struct Dealing {
  Share share;
  std::array<std::array<int, kThreads / kWarpSize>, 2> scans;
};

// The block calls this, with a thread for each token. One of them stores the share.
__device__ void deal(const SelectKeysParams& params, int all_clusters, Dealing& dealing) {
  const int tokens = params.requests.tokens();
  const int warps = ceil_div(tokens, kWarpSize);
  if (uniform_warp_index() >= warps) return;
  const auto sum_tokens = [&](int value, int round) {
    if (warps == 1) return warp_prefix_sum(value);
    return prefix_sum(value, warp_index(), warps, dealing.scans[round].data(),
                      [&] { named_barrier_sync(kWarpgroups, warps); });
  };
  const bool has_token = thread_index() < tokens;
  const SelectedList list(params, min(thread_index(), tokens - 1));
  const bool is_scored = has_token && list.visible_pools() > params.k;
  const int tiles = is_scored ? ceil_div(list.visible_pools(), kTileKeys) : 0;
  // Rounding up costs each token less than one cluster.
  const int each = max(ceil_div(sum_tokens(tiles, 0).total, all_clusters - tokens + 1),
                       cluster_size() * kWarpgroups);
  const int own = has_token ? max(ceil_div(tiles, each), 1) : 0;
  const int index = cluster_index() - sum_tokens(own, 1).before;
  if (index >= 0 && (index < own || thread_index() == tokens - 1)) {
    dealing.share = {
        .list = list, .token = thread_index(), .index = index, .clusters = index < own ? own : 0};
  }
}

// ---- Shared memory ------------------------------------------------------------------------------

template <typename Element>
struct Memory {
  static constexpr bool kIsFp8 = std::is_same_v<Element, Float8>;
  static constexpr int kRowBytes = kIndexChannels * sizeof(Element);
  static constexpr int kStages = kIsFp8 ? 3 : 2;

  // The radix select's memory later takes their place.
  std::array<std::array<std::byte, kTileKeys * kRowBytes>, kWarpgroups * kStages> keys;
  std::array<std::byte, kHeads * kRowBytes> query;
  alignas(16) std::array<float, kHeads> weights;  // By pass, then by lane, then by head.
  std::array<std::array<float, kTileKeys>, kIsFp8 ? kWarpgroups * kStages : 0> scales;
  std::array<FoundKeys, kThreads / kWarpSize> found;
  Dealing dealing;
  int is_last;

  __device__ static Memory& get() { return *dynamic_shared<Memory>(); }
};

// ---- The query ----------------------------------------------------------------------------------

// The query is the B operand. Of four adjacent lanes, each gets every fourth head in its
// accumulator.
template <typename Element>
__device__ void load_query(const SelectKeysParams& params, int token) {
  Memory<Element>& memory = Memory<Element>::get();
  const int head = thread_index() / kHeadLanes;
  const int part = thread_index() % kHeadLanes;
  const auto address = [&](int vector) {
    return shared_address(&memory.query) +
           swizzled_offset<kHeads>(head / 8 * 8 + head % 4 * 2 + head % 8 / 4, 8 * vector);
  };
  const std::byte* source = head < params.heads ? params.head(token, head) : nullptr;
  float weight = head < params.heads ? params.weight(token, head) : 0;
  if (Memory<Element>::kIsFp8 && params.q_dtype != ONEPASS_FLOAT8_E4M3 &&
      any_lane(source != nullptr)) {
    weight *= HeadPart<kHeadLanes>(source).quantize(params, address);
  } else {
#pragma unroll
    for (int vector = part; vector < Memory<Element>::kRowBytes / 16; vector += kHeadLanes) {
      store_shared(address(vector),
                   source != nullptr ? reinterpret_cast<const uint4*>(source)[vector] : uint4{});
    }
  }
  if (part == 0)
    memory.weights[head / kPassHeads * kPassHeads + head % 4 * kLaneHeads + head % kPassHeads / 4] =
        weight;
  fence_async_proxy();
  __syncthreads();
}

// ---- The scores ---------------------------------------------------------------------------------

// One warpgroup. Each of its warps copies the 16 keys whose scores it will hold.
template <typename Element>
class Scorer {
 public:
  __device__ Scorer(const SelectKeysParams& params, const SelectedList& list, const Share& share)
      : params_(params),
        copier_(params, Shared::get().found[uniform_warp_index()]),
        first_row_(uniform_warp_index() % kWarpgroupWarps * kWarpKeys),
        own_key_(opaque(first_row_ + lane_index() % 2 * 8 + lane_index() / 4)),
        request_(list.request()),
        keys_(list.visible_pools()),
        warpgroup_(uniform_warp_index() / kWarpgroupWarps),
        blocks_(share.clusters * cluster_size()),
        first_key_((warpgroup_ * blocks_ + share.index * cluster_size() + cluster_rank()) *
                   kTileKeys) {}

  __device__ void load_first_tiles() const {
#pragma unroll 1
    for (int slot = 0; slot < kStages - 1; ++slot) copy_tile(slot, slot);
  }

  // The main loop.
  __device__ void score(float* scores) const {
    int slot = 0;
    scores = std::bit_cast<float*>(opaque(std::bit_cast<uint64_t>(scores + own_key_)));
#pragma unroll 1
    for (int first = first_key_, turn = 0; first < keys_; first += step(), ++turn) {
      wait_for_copies<kStages - 2>();
      fence_async_proxy();
      named_barrier_sync<kWarpgroupWarps>(warpgroup_);
      copy_tile(turn + kStages - 1, slot > 0 ? slot - 1 : kStages - 1);
      float sum = score_tile(warpgroup_ * kStages + slot, 0);
      if (params_.heads > kPassHeads) sum += score_tile(warpgroup_ * kStages + slot, kPassHeads);
      if (lane_index() % 4 < 2) __stcg(scores + first, sum);
      slot = slot + 1 < kStages ? slot + 1 : 0;
    }
  }

 private:
  using Shared = Memory<Element>;
  static constexpr int kStages = Shared::kStages;

  [[nodiscard]] __device__ int step() const { return blocks_ * kWarpgroups * kTileKeys; }

  // Each stage is a group of copies, even past the last key.
  __device__ void copy_tile(int turn, int slot) const {
    Shared& memory = Shared::get();
    const int stage = warpgroup_ * kStages + slot;
    if (first_key_ + turn * step() < keys_) {
      copier_.copy(
          {request_, first_key_ + first_row_, step(), keys_}, turn,
          shared_address(&memory.keys[stage]) + first_row_ * 128,
          shared_address(&memory.scales) + (stage * kTileKeys + first_row_) * sizeof(float));
    }
    commit_copies();
  }

  // Returns the own key's score from 32 heads.
  [[nodiscard]] __device__ __forceinline__ float score_tile(int stage, int first_head) const {
    Shared& memory = Shared::get();
    const SharedTiles keys(shared_address(&memory.keys[stage]));
    const SharedTiles query(shared_address(&memory.query) + first_head * 128);
    const float* own_weights = &memory.weights[first_head + lane_index() % 4 * kLaneHeads];
    const std::array weights{load_quad(own_weights), load_quad(own_weights + 4)};
    const float scale = Shared::kIsFp8 ? memory.scales[stage][own_key_] : 1;
    Accumulator<kPassHeads> products;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Shared::kRowBytes / 32; ++step) {
      wgmma<Element>(std::span(products), keys.at<SumOver::kColumns>(step / 4 * kTileKeys * 128),
                     step % 4, query.at<SumOver::kColumns>(step / 4 * kHeads * 128), step % 4,
                     step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>(std::span(products));

    // Epilogue: ReLU, the weighted sum over heads, and the key's scale. Neighbouring lanes each
    // take over one of their two keys.
    std::array<float, 2> sums{};
#pragma unroll
    for (int e = 0; e < 2 * kLaneHeads; ++e) {
      const int head = e / 2;
      const float product = products[head / 2][e % 2 * 2 + head % 2];
      sums[e % 2] = fmaf(weights[head / 4][head % 4], max_or_nan(product, 0), sums[e % 2]);
    }
    const bool is_odd = lane_index() % 2 == 1;
    const float theirs = from_lane(is_odd ? sums[0] : sums[1], lane_index() ^ 1);
    return sum_lanes<4, 2>((is_odd ? sums[1] : sums[0]) + theirs) * scale;
  }

  const SelectKeysParams& params_;
  KeyCopier<Element, kWarpKeys, /*kIsReadOnce=*/true> copier_;
  int first_row_;  // The warp's, in a tile.
  int own_key_;
  int request_;
  int keys_;
  int warpgroup_;
  int blocks_;  // Of the token.
  int first_key_;
};

// The whole cluster calls this once it has stored its scores. The last then sees the token's all.
__device__ bool cluster_arrives_last(int* counter, int clusters, int& is_last) {
  sync_cluster();
  if (clusters == 1) return true;
  if (cluster_rank() == 0 && thread_index() == 0) is_last = arrives_last(counter, clusters) ? 1 : 0;
  sync_cluster();
  const bool answer = any_lane(ClusterAddress(shared_address(&is_last), 0).load_int() != 0);
  finish_cluster_reads();
  wait_for_cluster_reads();
  return answer;
}

// ---- The kernel ---------------------------------------------------------------------------------

template <typename Element>
__global__ void __launch_bounds__(kThreads, 2)
    select_keys_few_tokens(const __grid_constant__ SelectKeysParams params, ScoreChunk chunk,
                           int clusters, int* counters) {
  static_assert(sizeof(Memory<Element>) ==
                FewTokensSelection::memory_bytes(Memory<Element>::kIsFp8));
  static_assert(sizeof(Memory<Element>::keys) >= FewTokensSelection::kKeyBytes);
  follow_previous_launch();
  deal(params, clusters, Memory<Element>::get().dealing);
  __syncthreads();
  const Share& share = Memory<Element>::get().dealing.share;
  if (block_index() + 1 == static_cast<int>(gridDim.x)) report_bad_requests(params);
  if (share.clusters == 0) return;

  const SelectedList& list = share.list;
  const bool is_scored = list.visible_pools() > params.k;
  const Scorer<Element> scorer(params, list, share);
  if (is_scored) scorer.load_first_tiles();
  if (share.index == 0 && cluster_rank() == 0) list_rest(params, list, share.token);
  if (is_scored) {
    load_query<Element>(params, share.token);
    scorer.score(chunk.of(share.token));
    if (!cluster_arrives_last(counters + share.token, share.clusters,
                              Memory<Element>::get().is_last))
      return;
  }
  list_pools(params, list, share.token, [&](auto store) {
    using InRegisters = RegisterSelect<kThreads>;
    static_assert(sizeof(InRegisters::Memory) <= FewTokensSelection::kKeyBytes);
    const float* scores = chunk.of(share.token);
    const int count = list.visible_pools();
    return count > params.k && count <= cluster_size() * InRegisters::kBlockScores
               ? InRegisters(scores, count).run(params.k, store)
               : radix_select(scores, count, params.k, store);
  });
}

}  // namespace

void select_few_tokens_cuda(const SelectKeysParams& params, const SelectKeysPlan& plan,
                            const onepass_context& context) {
  const LaunchShape& shape = plan.few_tokens.shape();
  const ScoreChunk chunk{.scores = static_cast<float*>(context.workspace),
                         .pitch = plan.pitch,
                         .first_token = 0,
                         .end_token = params.requests.tokens()};
  const auto run = [&]<typename Element>() {
    launch<select_keys_few_tokens<Element>>(plan.few_tokens, context.stream, params, chunk,
                                            static_cast<int>(shape.blocks / shape.cluster_size),
                                            static_cast<int*>(context.counters));
  };
  params.cache.is_fp8() ? run.template operator()<Float8>()
                        : with_activation_type(params.cache.dtype, run);
}

}  // namespace onepass
