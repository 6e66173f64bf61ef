// The router for few tokens, and for float32 weights.
//
// Few tokens must not leave most of the GPU idle while the weights load. So a block multiplies a
// tile of 32 tokens by only 16 experts over a part of the hidden size, straight from global memory,
// and leaves its sums in the workspace. A few of the tile's blocks, its *finishers*, add the sums
// up in order and choose the routes.
//
// A fence and a counter after the product would take two more trips to L2. So while the weights
// load, a further warp marks the block's sums as missing, and counts the block in. The last to be
// counted are the finishers. Once all are in, they read the sums until none is missing.
#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>

#include "device/finishers.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "ops/moe/route/selection.cuh"

namespace onepass::few_tokens {
namespace {

constexpr int kThreads = (kWarps + 1) * kWarpSize;
constexpr uint32_t kMissing = 0xFFFFFFFF;  // A NaN that no arithmetic gives.
constexpr int kGroupTokens = 8;            // Of one mma.
constexpr int kGroups = kTokens / kGroupTokens;

struct Grid {
  Divisor splits;
  Divisor expert_tiles;
  int first_token;
  int tokens;
  int finishers;
  float* sums;  // [token, split], each an ExpertRow.
  int* counters;
};

// What one block works on. Its tokens count from the launch's first.
struct Share {
  int tile;
  int first_token;
  int tokens;
  int first_expert;
  int split;

  __device__ static Share of_block(const Grid& grid) {
    const auto [rest, split] = grid.splits.divide(block_index());
    const auto [tile, expert_tile] = grid.expert_tiles.divide(rest);
    return {tile, tile * kTokens, min(grid.tokens - tile * kTokens, kTokens),
            expert_tile * kExperts, split};
  }

  [[nodiscard]] __device__ bool has_group(int group) const { return group * kGroupTokens < tokens; }
};

template <int kOwn>
struct SharedStorage {
  alignas(16) std::array<std::array<float, kTokens * kExperts>, kWarps> warp_sums;
  Biases<kOwn> biases;
  std::array<SelectionMemory<kOwn>, kFinishedTokens> selections;
  uint32_t tasks;  // See finishers.cuh.
};

// ---- The product --------------------------------------------------------------------------------

// A lane has the same 8 columns of two experts and of one token. Their order does not matter.
template <typename T>
__device__ void multiply(FragmentC& sums, const std::array<Vector<T>, 2>& weights,
                         const Vector<T>& x) {
  const auto& [upper, lower] = weights;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    mma<T>(sums, {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]},
           {x.words[i], x.words[i + 1]});
  }
}

// The token is exact in tf32.
template <typename T>
__device__ void multiply(FragmentC& sums, const std::array<Vector<float>, 2>& weights,
                         const Vector<T>& x) {
  const auto& [upper, lower] = weights;
  const Floats values = unpack(x);
  FragmentC own{};
#pragma unroll
  for (int i = 0; i < kVectorSize; i += 2) {
    mma_float32(own, {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]},
                {bits_of(values[i]), bits_of(values[i + 1])});
  }
  add_to(sums, own);
}

// The warps of all splits take the steps of 32 columns in turn, and load several before they
// multiply. Rows past a matrix's end repeat its last.
template <typename T, typename Weight>
class WarpProduct {
 public:
  __device__ WarpProduct(const RouteParams& params, const Grid& grid, const Share& share)
      : params_(params),
        share_(share),
        first_token_(grid.first_token + share.first_token),
        stride_(grid.splits.value() * kWarps * kStepColumns),
        first_column_((share.split * kWarps + uniform_warp_index()) * kStepColumns) {}

  __device__ void load_weights() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int expert =
          min(share_.first_expert + 8 * half + lane_index() / 4, params_.shape.experts - 1);
      const auto loaded = load(params_.weight.row<const Weight, true>(expert));
#pragma unroll
      for (int step = 0; step < kSteps; ++step) weights_[step][half] = loaded[step];
    }
  }

  __device__ void load_tokens() {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group > 0 && !share_.has_group(group)) break;
      const int token = min(group * kGroupTokens + lane_index() / 4, share_.tokens - 1);
      tokens_[group] = load(params_.x.row<const T, true>(first_token_ + token));
    }
  }

  // Returns whether there are more steps.
  __device__ bool add_product() {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group > 0 && !share_.has_group(group)) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        multiply(sums_[group], weights_[step], tokens_[group][step]);
    }
    first_column_ += kSteps * stride_;
    return first_column_ < params_.shape.hidden;
  }

  __device__ void store(std::array<float, kTokens * kExperts>& by_token) const {
#pragma unroll
    for (int e = 0; e < 4 * kGroups; ++e) {
      if (e >= 4 && !share_.has_group(e / 4)) break;
      const int token = e / 4 * kGroupTokens + lane_index() % 4 * 2 + e % 2;
      by_token[token * kExperts + e / 2 % 2 * 8 + lane_index() / 4] = sums_[e / 4][e % 4];
    }
  }

 private:
  static constexpr int kSteps = std::is_same_v<Weight, float> ? 2 : 3;

  template <typename Element>
  __device__ std::array<Vector<Element>, kSteps> load(const Element* row) const {
    std::array<Vector<Element>, kSteps> vectors{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = first_column_ + step * stride_ + lane_index() % 4 * kVectorSize;
      if (column < params_.shape.hidden)
        vectors[step] = load_vector(row + static_cast<uint32_t>(column));
    }
    return vectors;
  }

  const RouteParams& params_;
  const Share& share_;
  int first_token_;
  int stride_;
  int first_column_;
  std::array<std::array<Vector<Weight>, 2>, kSteps> weights_;
  std::array<std::array<Vector<T>, kSteps>, kGroups> tokens_;
  std::array<FragmentC, kGroups> sums_{};
};

// ---- The sums in the workspace ------------------------------------------------------------------

__device__ void store_sums(void* destination, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(destination),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ uint4 load_sums(const float* source) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source)
               : "memory");
  return words;
}

template <int kOwn>
__device__ float* row_of(const Grid& grid, int token, int split) {
  return grid.sums +
         static_cast<uint32_t>(token * grid.splits.value() + split) * (kOwn * kWarpSize);
}

// A warp stores the block's sums for one group of tokens, four in each lane.
template <int kOwn>
__device__ void store_group(const Grid& grid, const Share& share, int group, uint4 words) {
  const int token = group * kGroupTokens + lane_index() / 4;
  float* const row = row_of<kOwn>(grid, share.first_token + token, share.split);
  if (token < share.tokens) store_sums(row + share.first_expert + lane_index() % 4 * 4, words);
}

// Adds up four experts' sums for a token, as soon as all have come.
template <int kOwn>
__device__ Quad collect(const Grid& grid, int token, int first_expert) {
  const auto* const first = std::bit_cast<const float*>(
      opaque(std::bit_cast<uint64_t>(row_of<kOwn>(grid, token, 0) + first_expert)));
  std::array<uint4, kMaxSplits> parts{};
  uint32_t largest;
  do {
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      if (split < grid.splits.value()) parts[split] = load_sums(first + split * kOwn * kWarpSize);
    }
    largest = 0;
#pragma unroll
    for (const auto [a, b, c, d] : parts) largest = max(largest, max(max(a, b), max(c, d)));
  } while (largest == kMissing);
  Quad sums = unpack_quad<float>(parts[0]);
#pragma unroll
  for (int split = 1; split < kMaxSplits; ++split) add_to(sums, unpack_quad<float>(parts[split]));
  return sums;
}

// ---- The warps' roles ---------------------------------------------------------------------------

template <typename T, typename Weight, int kOwn>
__device__ void multiply_share(const RouteParams& params, const Grid& grid, const Share& share,
                               SharedStorage<kOwn>& storage) {
  const int warp = uniform_warp_index();
  WarpProduct<T, Weight> product(params, grid, share);
  product.load_weights();
  follow_previous_launch();
  product.load_tokens();
  storage.biases.template load<T, kWarps * kWarpSize>(params, thread_index());
#pragma unroll 1
  while (product.add_product()) {
    product.load_weights();
    product.load_tokens();
  }
  product.store(storage.warp_sums[warp]);
  named_barrier_sync<kWarps + 1>(0);
  if (!share.has_group(warp)) return;
  Quad sums{};
#pragma unroll
  for (const auto& of_warp : storage.warp_sums)
    add_to(sums, load_quad(&of_warp[4 * thread_index()]));
  store_group<kOwn>(grid, share, warp, std::bit_cast<uint4>(sums));
}

// The marks precede the barrier, and so the sums that replace them.
template <int kOwn>
__device__ void count_in(const Grid& grid, const Share& share, int finishers,
                         SharedStorage<kOwn>& storage) {
  follow_previous_launch();
#pragma unroll 1
  for (int group = 0; share.has_group(group); ++group)
    store_group<kOwn>(grid, share, group, {kMissing, kMissing, kMissing, kMissing});
  __syncwarp();
  named_barrier_arrive<kWarps + 1>(0);
  if (lane_index() != 0) return;
  const int blocks = grid.splits.value() * grid.expert_tiles.value();
  storage.tasks = count_block_in(grid.counters + share.tile, blocks, finishers);
}

// The block chooses the routes of up to kFinishedTokens, from `first` on.
template <typename T, int kOwn>
__device__ void finish(const RouteParams& params, const Grid& grid, int first, int tokens,
                       SharedStorage<kOwn>& storage) {
  constexpr int kQuads = kOwn * kWarpSize / 4;
#pragma unroll 1
  for (int index = thread_index(); index < tokens * kQuads; index += kThreads) {
    const int expert = index % kQuads * 4;
    const int token = first + index / kQuads;
    const Quad sums = expert < params.shape.experts ? collect<kOwn>(grid, token, expert) : Quad{};
    store_quad(&storage.selections[index / kQuads].row[expert],
               to_scores<T>(params, storage.biases, grid.first_token + token, expert, sums));
  }
  __syncthreads();
  if (const int warp = uniform_warp_index(); warp < tokens)
    Selection<kOwn>(params, storage.biases, storage.selections[warp])
        .route(grid.first_token + first + warp);
}

// ---- Kernel -------------------------------------------------------------------------------------

template <typename T, typename Weight, int kOwn>
__global__ void __launch_bounds__(kThreads, 2)
    route_few_tokens(const __grid_constant__ Grid grid,
                     const __grid_constant__ RouteParams params) {
  __shared__ SharedStorage<kOwn> storage;
  const Share share = Share::of_block(grid);
  const int finishers = min(ceil_div(share.tokens, kFinishedTokens), grid.finishers);
  if (uniform_warp_index() < kWarps) {
    multiply_share<T, Weight>(params, grid, share, storage);
  } else {
    count_in(grid, share, finishers, storage);
  }
  __syncthreads();
  bool is_first = true;
#pragma unroll 1
  for (uint32_t tasks = uniform(static_cast<int>(storage.tasks)); tasks != 0;) {
#pragma unroll 1
    for (int token = pop_lowest_bit(tasks) * kFinishedTokens; token < share.tokens;
         token += finishers * kFinishedTokens, is_first = false) {
      if (!is_first) __syncthreads();
      finish<T>(params, grid, share.first_token + token, min(share.tokens - token, kFinishedTokens),
                storage);
    }
  }
}

}  // namespace
}  // namespace onepass::few_tokens

void onepass::route_few_tokens_cuda(const RouteParams& params, const RoutePlan& plan,
                                    const onepass_context& context) {
  using namespace few_tokens;
  const RouteShape& shape = params.shape;
  for (int first = 0; first < shape.tokens; first += kChunkTokens) {
    const Grid grid{.splits = Divisor(plan.splits),
                    .expert_tiles = Divisor(plan.expert_tiles),
                    .first_token = first,
                    .tokens = std::min(shape.tokens - first, kChunkTokens),
                    .finishers = plan.finishers,
                    .sums = static_cast<float*>(context.workspace),
                    .counters = static_cast<int*>(context.counters)};
    const Launch& planned = grid.tokens == kChunkTokens ? plan.launch : plan.last;
    with_activation_type(params.dtype, [&]<typename T>() {
      with_constant<false, true>(shape.is_weight_float32, [&]<bool kFloat32>() {
        with_constant<9, 17, 32>(lane_experts(shape.experts), [&]<int kOwn>() {
          launch<route_few_tokens<T, std::conditional_t<kFloat32, float, T>, kOwn>>(
              planned, context.stream, grid, params);
        });
      });
    });
  }
}
