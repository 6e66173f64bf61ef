// moe for few tokens: two kernels, in which each route is a product with a vector.
//
// The time goes into reading the weights, so they pass from global memory straight into mma's A
// operand. A block multiplies 16 of their rows. Its warps divide the rows' *segments* of 128 bytes,
// and leave each segment's sums in shared memory, where one warp adds them in order.
//
// In the gate-up, the 16 rows are 8 of the gate and the same 8 of the up, and the SwiGLU is stored
// in 16 bits. In the down product, a block's segments run through all routes of one token, so it
// also combines them. For FP8 weights, each warp quantises the part of the vector that it needs.
#include <array>
#include <cstddef>
#include <type_traits>

#include "core/divisor.h"
#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/pairs.cuh"
#include "device/warp.cuh"
#include "ops/moe/moe_plan.h"

namespace onepass {
namespace {

using namespace by_route;

// ---- A warp's product ---------------------------------------------------------------------------

using SegmentSums = std::array<float, kRows>;

// Where one segment's operands are. A segment past the end has no `weights`.
struct Segment {
  const std::byte* weights;  // In the first of the upper 8 rows.
  const void* vector;
  std::array<const float*, 2> scales;  // Of the upper rows and the lower, in FP8.
};

struct RowStrides {
  int64_t row;
  int64_t to_lower;  // From the upper 8 rows to the lower.
};

// Multiplies four segments, each of which is known to 8 adjacent lanes.
//
// A segment is two *pieces*, of which a lane loads 16 bytes in each of two rows. The order within a
// piece does not matter, as long as the vector has the same. B's column n holds the vector's piece
// n, so that B is loaded once and by all lanes, and the product with piece n of the weights keeps
// only that column.
template <typename T, bool kFp8>
class SegmentProduct {
 public:
  __device__ SegmentProduct(const Segment& own, const RowStrides& strides) : own_(own) {
#pragma unroll
    for (int segment = 0; segment < kWarpSegments; ++segment) {
      const std::byte* first = pointer_from_lane(own.weights, 8 * segment);
      const std::byte* upper = first + lane_index() / 4 * strides.row + lane_index() % 4 * 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* source =
            reinterpret_cast<const uint4*>(upper + i / 2 * 64 + i % 2 * strides.to_lower);
        weights_[2 * segment + i / 2][i % 2] = first != nullptr ? stream_words(source) : uint4{};
      }
    }
    if (kFp8 && own.weights != nullptr) factors_ = {*own.scales[0], *own.scales[1]};
  }

  // The vector is read only now. `sums` has a place for each segment that exists.
  __device__ void multiply(const Fp8Options& options, SegmentSums* sums, int segments) {
    const Operand vector = load_vector_piece(options);
    std::array<float, 2> own_sums{};  // Of segment lane % 4, in row lane / 4 and 8 rows below.
#pragma unroll
    for (int piece = 0; piece < 2 * kWarpSegments; ++piece) {
      const FragmentC product = multiply_piece(weights_[piece], vector);
      if (lane_index() % 4 != piece / 2) continue;
      own_sums[0] += product[piece % 2];
      own_sums[1] += product[2 + piece % 2];
    }
    const int segment = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (kFp8) own_sums[half] *= from_lane(factors_[half], 8 * segment);
      if (segment < segments) sums[segment][8 * half + lane_index() / 4] = own_sums[half];
    }
  }

 private:
  static constexpr int kSteps = kFp8 ? 4 : 2;  // Of 16 columns, in a piece.

  using Operand = std::array<FragmentB, kSteps>;
  using Piece = std::array<uint4, 2>;  // In the upper row and the lower.

  // FP8 codes are exact in float16.
  __device__ Operand load_vector_piece(const Fp8Options& options) {
    constexpr int kVectors = kFp8 ? 2 : 1;
    const T* source =
        static_cast<const T*>(own_.vector) + lane_index() % 8 * kVectors * kVectorSize;
    std::array<Vector<T>, kVectors> stored{};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (own_.weights != nullptr) stored[i] = load_vector(source + i * kVectorSize);
    }
    if constexpr (kFp8) {
      const std::array values{unpack(stored[0]), unpack(stored[1])};
      const GroupScale scaling =
          options.scale_for(reduce_lanes<8>(largest_magnitude(values), max_or_nan));
      factors_ = {scaling.scale * factors_[0], scaling.scale * factors_[1]};
      const auto [low, high] = quantize_e4m3(values, scaling);
      return {widened(low.x), widened(low.y), widened(high.x), widened(high.y)};
    } else {
      const auto& words = stored[0].words;
      return {FragmentB{words[0], words[1]}, FragmentB{words[2], words[3]}};
    }
  }

  __device__ static FragmentB widened(uint32_t codes) {
    const uint2 pairs = dequantize_e4m3(codes);
    return {pairs.x, pairs.y};
  }

  __device__ static FragmentC multiply_piece(const Piece& piece, const Operand& vector) {
    const auto step_of = [](uint4 row, int step) -> FragmentB {
      const std::array words{row.x, row.y, row.z, row.w};
      if constexpr (kFp8) {
        return widened(words[step]);
      } else {
        return {words[2 * step], words[2 * step + 1]};
      }
    };
    FragmentC product{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const FragmentB upper = step_of(piece[0], step);
      const FragmentB lower = step_of(piece[1], step);
      mma<std::conditional_t<kFp8, Float16, T>>(product, {upper[0], lower[0], upper[1], lower[1]},
                                                vector[step]);
    }
    return product;
  }

  Segment own_;
  std::array<Piece, 2 * kWarpSegments> weights_;
  std::array<float, 2> factors_{};
};

// The block's warps multiply all segments. locate(segment) is called by all lanes of a warp, with
// any number. after_loads() runs while a warp's weights are on their way.
template <typename T, bool kFp8, typename Locate, typename AfterLoads>
__device__ __forceinline__ void multiply_segments(const MoeParams& params,
                                                  const RowStrides& strides, int segments,
                                                  SegmentSums* sums, Locate locate,
                                                  AfterLoads after_loads) {
  const int stride = block_size() / kWarpSize * kWarpSegments;
#pragma unroll 1
  for (int first = uniform_warp_index() * kWarpSegments; first < segments; first += stride) {
    const int own = first + lane_index() / 8;
    Segment segment = locate(min(own, segments - 1));
    if (own >= segments) segment.weights = nullptr;
    SegmentProduct<T, kFp8> product(segment, strides);
    after_loads();
    product.multiply(params.fp8, sums + first, segments - first);
  }
}

__device__ float add_segments(const SegmentSums* sums, int count, int row) {
  float sum = 0;
#pragma unroll 8
  for (int segment = 0; segment < count; ++segment) sum += sums[segment][row];
  return sum;
}

template <bool kFp8>
constexpr int kSegmentColumns = kFp8 ? kSegmentBytes : kSegmentBytes / 2;

// ---- Gate-up ------------------------------------------------------------------------------------

// The routes that are present, in shared memory.
struct PresentRoutes {
  std::array<int2, kMaxRoutes> entries;  // The route and its expert.
  int count;

  // One warp calls this.
  __device__ void list(const Routing& routing, int routes) {
    std::array<int, kMaxRoutes / kWarpSize> experts;
#pragma unroll
    for (int i = 0; i < kMaxRoutes / kWarpSize; ++i) {
      const int route = i * kWarpSize + lane_index();
      const auto [token, slot] = routing.top_k.divide(route);
      experts[i] = route < routes ? routing.expert(token, slot) : -1;
    }
    int found = 0;
#pragma unroll
    for (int i = 0; i < kMaxRoutes / kWarpSize; ++i) {
      const uint32_t present = ballot(experts[i] >= 0);
      if (experts[i] >= 0)
        entries[found + __popc(present & ((1U << lane_index()) - 1))] = {
            i * kWarpSize + lane_index(), experts[i]};
      found += __popc(present);
    }
    count = found;
  }
};

// Brings a unit's share of its expert's down weights into L2, so that memory does not idle between
// the kernels.
__device__ void prefetch_down(const MoeParams& params, Divisor row_lines, int expert, int unit) {
  const int lines = params.shape.hidden * params.shape.weight_bytes() / kRows;
  for (int line = thread_index(); line < lines; line += block_size()) {
    const auto [row, in_row] = row_lines.divide(unit * lines + line);
    prefetch_to_l2(params.down.row(expert, row) + in_row * kSegmentBytes);
  }
}

// Persistent blocks take *units* in turn: 8 outputs of one present route. Adjacent blocks have the
// same unit of different routes, so that routes which share an expert meet its weights in L2.
template <typename T, bool kFp8>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    moe_gate_up_by_route(const __grid_constant__ MoeParams params, Divisor down_segments,
                         T* activated) {
  constexpr int kOutputs = kRows / 2;
  constexpr int64_t kMostPrefetchedBytes = 20 << 20;
  __shared__ PresentRoutes present;
  const MoeShape& shape = params.shape;
  follow_previous_launch();
  if (warp_index() == 0) present.list(params.routing, shape.tokens * shape.top_k);
  __syncthreads();

  const int segments = shape.hidden / kSegmentColumns<kFp8>;
  const int64_t row_stride = params.gate_up.rows.strides[1];
  const RowStrides strides{.row = row_stride, .to_lower = shape.width * row_stride};
  const int routes = present.count;
  const bool prefetches =
      int64_t{routes} * shape.hidden * shape.width * shape.weight_bytes() <= kMostPrefetchedBytes;
  // The sums have two buffers, so that one barrier a unit is enough.
  int buffer = 0;
#pragma unroll 1
  for (int item = block_index(); item < routes * (shape.width / kOutputs);
       item += static_cast<int>(gridDim.x), buffer ^= 1) {
    const int unit = item / routes;
    const auto [route, expert] = present.entries[item % routes];
    const int first_row = unit * kOutputs;
    const T* x = params.x.row<const T, true>(params.routing.top_k.divide(route).quotient);
    SegmentSums* sums = dynamic_shared<SegmentSums>() + buffer * segments;
    const auto locate = [&, expert = expert](int segment) -> Segment {
      const auto scale = [&](int row) {
        return kFp8 ? params.gate_up.scale(expert, row / kWeightBlock, segment) : nullptr;
      };
      return {.weights = params.gate_up.row(expert, first_row) + segment * kSegmentBytes,
              .vector = x + segment * kSegmentColumns<kFp8>,
              .scales = {scale(first_row), scale(shape.width + first_row)}};
    };
    bool must_prefetch = prefetches;
    multiply_segments<T, kFp8>(params, strides, segments, sums, locate, [&, expert = expert] {
      if (must_prefetch) prefetch_down(params, down_segments, expert, unit);
      must_prefetch = false;
    });
    __syncthreads();
    if (warp_index() != 0) continue;
    const float gate = round_to<T>(add_segments(sums, segments, lane_index() % kRows));
    const float up = from_lane(gate, lane_index() % kOutputs + kOutputs);
    if (lane_index() < kOutputs)
      activated[route * shape.width + first_row + lane_index()] =
          from_float<T>(params.swiglu.of<T>(gate, up));
  }
}

// ---- Down ---------------------------------------------------------------------------------------

// A block makes 16 outputs of one token. The gate-up has already waited for whatever wrote the
// routing, so the weights load before that kernel ends.
template <typename T, bool kFp8>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    moe_down_by_route(const __grid_constant__ MoeParams params, Divisor tokens,
                      Divisor route_segments, const T* activated) {
  const MoeShape& shape = params.shape;
  const auto [unit, token] = tokens.divide(block_index());
  const int first_row = unit * kRows;
  const bool has_slot = lane_index() < shape.top_k;  // Lane j looks at slot j.
  const int own_expert = has_slot ? params.routing.expert(token, lane_index()) : -1;
  const float own_weight = has_slot ? params.routing.weight(token, lane_index()) : 0;
  uint32_t present = ballot(own_expert >= 0);

  const int64_t row_stride = params.down.rows.strides[1];
  const RowStrides strides{.row = row_stride, .to_lower = kRows / 2 * row_stride};
  auto* sums = dynamic_shared<SegmentSums>();
  const auto locate = [&, token = token](int segment) -> Segment {
    const auto [rank, in_route] = route_segments.divide(segment);
    const auto slot = static_cast<int>(__fns(present, 0, rank + 1));
    const int expert = from_lane(own_expert, slot);
    const float* scale =
        kFp8 ? params.down.scale(expert, first_row / kWeightBlock, in_route) : nullptr;
    return {.weights = params.down.row(expert, first_row) + in_route * kSegmentBytes,
            .vector = activated + (token * shape.top_k + slot) * shape.width +
                      in_route * kSegmentColumns<kFp8>,
            .scales = {scale, scale}};
  };
  multiply_segments<T, kFp8>(params, strides, __popc(present) * route_segments.value(), sums,
                             locate, follow_previous_launch);
  follow_previous_launch();  // For a warp without segments.
  __syncthreads();
  if (warp_index() != 0) return;

  const int row = lane_index() % kRows;
  const float shared =
      params.shared ? to_float(params.shared.row<const T, true>(token)[first_row + row]) : 0;
  float routed = 0;
  for (; present != 0; sums += route_segments.value()) {
    const float weight = from_lane(own_weight, pop_lowest_bit(present));
    routed = fmaf(weight, round_to<T>(add_segments(sums, route_segments.value(), row)), routed);
  }
  __syncwarp();  // The result may replace `shared`, which two lanes read.
  if (lane_index() < kRows)
    params.out.row<T, true>(token)[first_row + row] = from_float<T>(params.finish(routed, shared));
}

}  // namespace

void moe_by_route_cuda(const MoeParams& params, const MoePlan& plan, void* activated,
                       void* stream) {
  const MoeShape& shape = params.shape;
  const Divisor route_segments(shape.width * shape.weight_bytes() / kSegmentBytes);
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<false, true>(shape.is_fp8, [&]<bool kFp8>() {
      auto* rows = static_cast<T*>(activated);
      launch<moe_gate_up_by_route<T, kFp8>>(plan.gate_up, stream, params, route_segments, rows);
      launch<moe_down_by_route<T, kFp8>>(plan.down, stream, params, Divisor(shape.tokens),
                                         route_segments, rows);
    });
  });
}

}  // namespace onepass
