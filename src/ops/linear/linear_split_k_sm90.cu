// linear with up to 64 tokens to a cluster, whose blocks have the parts of K. See product.cuh.
//
// A block's warps have different rows and share its tokens, so it loads and prepares only an eighth
// of their columns. The blocks add up their sums through distributed shared memory.
//
//   Barrier                  Completes when
//   publish_to_cluster       with a norm: each block has the inverse RMS of its share of the tokens
//   __syncthreads            with a norm: the block has them all
//   __syncthreads, twice     each batch of items is in shared memory; and it is done with
//   publish_to_cluster       each block's sums have replaced its items and stages
//   wait_for_cluster_reads   they have been read, so that a block may exit
#include "device/cluster.cuh"
#include "device/launch.cuh"
#include "ops/linear/product.cuh"

namespace onepass {
namespace {

constexpr int kThreads = LinearLayout::kWarps * kWarpSize;

// In this and in the epilogue, the blocks take the tokens in turn.
template <typename T>
__device__ void find_norms(const LinearParams& params, const LinearShare& share) {
#pragma unroll 1
  for (int token = uniform_warp_index() * cluster_size() + cluster_rank(); token < share.tokens;
       token += LinearLayout::kWarps * cluster_size())
    find_inverse_rms<T>(params, share, token);
  publish_to_cluster();
  const int owner = thread_index() & (cluster_size() - 1);
  if (thread_index() < share.tokens && owner != cluster_rank()) {
    float& own = inverse_rms_of(thread_index());
    own = ClusterAddress(shared_address(&own), owner).load_float();
  }
  __syncthreads();
}

// A thread adds the parts of four rows.
template <typename T, LinearLayout kLayout>
__device__ void add_parts(const LinearShare& share, const float* sums) {
  constexpr int kQuads = kLayout.rows() / 4;
  const int first_row = thread_index() % kQuads * 4;
  const int rows = share.end_row - share.block_row - first_row;
#pragma unroll 1
  for (int token = thread_index() / kQuads * cluster_size() + cluster_rank();
       rows > 0 && token < share.tokens; token += kThreads / kQuads * cluster_size()) {
    const SharedAddress own = shared_address(sums + token * kLayout.sums_pitch() + first_row);
    std::array<float4, LinearLayout::kParts> parts{};
#pragma unroll
    for (int part = 0; part < LinearLayout::kParts; ++part) {
      if (part < cluster_size()) parts[part] = ClusterAddress(own, part).load_float4(0);
    }
    Quad total{};
#pragma unroll
    for (const float4& part : parts) add_to(total, {part.x, part.y, part.z, part.w});
    share.projection->output(share.group).store<T>(token, share.block_row + first_row, total, rows);
  }
}

template <typename T, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, kRowTiles* kTokenTiles > 8 ? 1 : 2)
    linear_split_k(const __grid_constant__ LinearSchedule schedule,
                   const __grid_constant__ LinearParams params) {
  constexpr LinearLayout kLayout = LinearLayout::split_k(kRowTiles, kTokenTiles);
  static_assert(kLayout.items_offset(0) + sizeof(float) * kLayout.tokens() * kLayout.sums_pitch() <=
                kLayout.stage_offset(1, 0));
  const LinearShare share(params, schedule, kLayout, cluster_index(), cluster_rank());
  const auto own = multiply_part<T, kLayout>(params, share, [&] { find_norms<T>(params, share); });

  auto* sums = dynamic_shared<float>(kLayout.items_offset(0));
  store_part<kLayout>(sums + warp_index() * kLayout.warp_rows(), kLayout.sums_pitch(), own);
  publish_to_cluster();
  add_parts<T, kLayout>(share, sums);
  finish_cluster_reads();
  wait_for_cluster_reads();
}

}  // namespace

void linear_split_k_cuda(const LinearParams& params, const LinearPlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<1, 2>(plan.layout.row_tiles, [&]<int kRowTiles>() {
      with_constant<2, 4, 8>(plan.layout.token_tiles, [&]<int kTokenTiles>() {
        launch<linear_split_k<T, kRowTiles, kTokenTiles>>(plan.launch, stream, plan.schedule,
                                                          params);
      });
    });
  });
}

}  // namespace onepass
