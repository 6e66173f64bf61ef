// moe for few tokens: two kernels, in which each route is a product with a vector.
//
// The time goes into reading the weights, so they pass from global memory straight into mma's A
// operand. A block multiplies 16 of their rows. Its warps divide the rows' *segments*, or K blocks,
// and leave each segment's sums in shared memory, where one warp adds them in order.
//
// In the gate-up, the 16 rows are 8 of the gate and the same 8 of the up, and the SwiGLU is stored
// in 16 bits. In the down product, a block's segments run through all routes of one token, so it
// also combines them. For FP8 weights, each warp quantises the part of the vector that it needs.
#include <array>
#include <bit>
#include <cstddef>
#include <type_traits>
#include <variant>

#include "core/divisor.h"
#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/mxfp4.cuh"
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
  std::array<const void*, 2> scales;  // Of the upper rows and the lower; in MXFP4, of their first.
};

struct RowStrides {
  int64_t row;
  int64_t to_lower;   // From the upper 8 rows to the lower.
  int64_t scale_row;  // In MXFP4.
};

template <typename Element>
constexpr int kSegmentBytes = std::is_same_v<Element, Float4Pair> ? 64 : 128;

template <typename Element>
constexpr int kSegmentColumns = sizeof(Element) == 1 ? 128 : 64;

template <typename Element>
__device__ const void* scale_of(const ExpertWeights& weights, int expert, int row, int segment) {
  if constexpr (std::is_same_v<Element, Float8>) {
    return weights.scale(expert, row / kWeightBlock, segment);
  } else if constexpr (std::is_same_v<Element, Float4Pair>) {
    return weights.row_scales(expert, row) + segment * (kSegmentColumns<Element> / kMxfp4GroupSize);
  } else {
    return nullptr;
  }
}

// Multiplies four segments, each of which is known to 8 adjacent lanes.
//
// A segment is two *pieces*, of which a lane loads 16 bytes in each of two rows. In MXFP4 the 16
// bytes are one scale's codes, and their halves are the lane's part of both pieces. The order
// within a piece does not matter, as long as the vector has the same. B's column n holds the
// vector's piece n, so that B is loaded once and by all lanes, and the product with piece n of the
// weights keeps only that column.
template <typename T, typename Element>
class SegmentProduct {
 public:
  __device__ SegmentProduct(const Segment& own, const RowStrides& strides) : own_(own) {
#pragma unroll
    for (int segment = 0; segment < kWarpSegments; ++segment) {
      const std::byte* first = pointer_from_lane(own.weights, 8 * segment);
      const std::byte* upper = first + lane_index() / 4 * strides.row + lane_index() % 4 * 16;
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        const auto* source =
            reinterpret_cast<const uint4*>(upper + i / 2 * 64 + i % 2 * strides.to_lower);
        weights_[kLoads * segment + i / 2][i % 2] =
            first != nullptr ? stream_words(source) : uint4{};
      }
      if constexpr (kMxfp4) load_exponents(segment, strides.scale_row);
    }
    if (kFp8 && own.weights != nullptr)
      factors_ = {*static_cast<const float*>(own.scales[0]),
                  *static_cast<const float*>(own.scales[1])};
  }

  // The vector is read only now. `sums` has a place for each segment that exists.
  __device__ void multiply(const Fp8Options& options, SegmentSums* sums, int segments) {
    const Operand vector = load_vector_piece(options);
    std::array<float, 2> own_sums{};  // Of segment lane % 4, in row lane / 4 and 8 rows below.
#pragma unroll
    for (int piece = 0; piece < 2 * kWarpSegments; ++piece) {
      const FragmentC product = multiply_piece(piece, vector);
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
  static constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  static constexpr bool kMxfp4 = std::is_same_v<Element, Float4Pair>;
  static constexpr int kLoads = kSegmentBytes<Element> / 64;    // In a row of a segment.
  static constexpr int kSteps = kSegmentColumns<Element> / 32;  // Of 16 columns, in a piece.

  using Operand = std::array<FragmentB, kSteps>;

  // A segment past the end has the last one's scales.
  __device__ void load_exponents(int segment, int64_t row_stride) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* first =
          static_cast<const uint8_t*>(pointer_from_lane(own_.scales[half], 8 * segment));
      exponents_[segment][half] = first[lane_index() / 4 * row_stride + lane_index() % 4];
    }
  }

  // FP8 codes are exact in float16.
  __device__ Operand load_vector_piece(const Fp8Options& options) {
    constexpr int kVectors = kSteps / 2;
    const int part = kMxfp4 ? lane_index() % 4 * 2 + lane_index() / 4 % 2 : lane_index() % 8;
    const T* source = static_cast<const T*>(own_.vector) + part * kVectors * kVectorSize;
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
      return std::bit_cast<Operand>(stored);
    }
  }

  __device__ static FragmentB widened(uint32_t codes) {
    const uint2 pairs = dequantize_e4m3(codes);
    return {pairs.x, pairs.y};
  }

  // Of the upper row or the lower.
  [[nodiscard]] __device__ FragmentB weight_step(int piece, int half, int step) const {
    const auto words = std::bit_cast<std::array<uint32_t, 4>>(weights_[piece * kLoads / 2][half]);
    if constexpr (kMxfp4) {
      const uint32_t codes = words[piece % 2 * 2 + step / 2] >> step % 2 * 16;
      return std::bit_cast<FragmentB>(
          Mxfp4Scale<T>(exponents_[piece / 2][half]).dequantize(table_.biased(codes)));
    } else if constexpr (kFp8) {
      return widened(words[step]);
    } else {
      return {words[2 * step], words[2 * step + 1]};
    }
  }

  [[nodiscard]] __device__ FragmentC multiply_piece(int piece, const Operand& vector) const {
    FragmentC product{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const FragmentB upper = weight_step(piece, 0, step);
      const FragmentB lower = weight_step(piece, 1, step);
      mma<std::conditional_t<kFp8, Float16, T>>(product, {upper[0], lower[0], upper[1], lower[1]},
                                                vector[step]);
    }
    return product;
  }

  Segment own_;
  std::conditional_t<kMxfp4, Mxfp4Table, std::monostate> table_;
  std::array<std::array<uint4, 2>, kLoads * kWarpSegments>
      weights_;  // The upper row and the lower.
  std::array<std::array<uint32_t, 2>, kWarpSegments> exponents_;
  std::array<float, 2> factors_{};
};

// The block's warps multiply all segments. locate(segment) is called by all lanes of a warp, with
// any number. after_loads() runs while a warp's weights are on their way.
template <typename T, typename Element, typename Locate, typename AfterLoads>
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
    SegmentProduct<T, Element> product(segment, strides);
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

// The last units each bring an equal share of their expert's first down weights into L2,
// so that memory does not idle between the kernels.
template <typename Element>
__device__ void prefetch_down(const MoeParams& params, Divisor row_segments, int expert, int unit) {
  const int segments = params.shape.hidden / kSegmentColumns<Element> * (kRows / 2);
  for (int segment = thread_index(); segment < segments; segment += block_size()) {
    const auto [row, in_row] = row_segments.divide(unit * segments + segment);
    prefetch_to_l2(params.down.row(expert, row) + in_row * kSegmentBytes<Element>);
  }
}

// Persistent blocks take *units* in turn: 8 outputs of one present route. Adjacent blocks have the
// same unit of different routes, so that routes which share an expert meet its weights in L2. Where
// there are enough blocks, each stays with one route.
template <typename T, typename Element>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 2)
    moe_gate_up_by_route(const __grid_constant__ MoeParams params, Divisor down_segments,
                         T* activated) {
  constexpr int kOutputs = kRows / 2;
  constexpr int kPrefetchedBytes = 8 << 20;
  __shared__ PresentRoutes present;
  const MoeShape& shape = params.shape;
  follow_previous_launch();
  if (warp_index() == 0) present.list(params.routing, shape.tokens * shape.top_k);
  __syncthreads();

  const int routes = present.count;
  if (routes == 0) return;
  const auto blocks = static_cast<int>(gridDim.x);
  const int stride = blocks >= routes ? blocks / routes * routes : blocks;
  if (block_index() >= stride) return;

  const int units = shape.width / kOutputs;
  const int segments = shape.hidden / kSegmentColumns<Element>;
  const int64_t row_stride = params.gate_up.rows.strides[1];
  const RowStrides strides{.row = row_stride,
                           .to_lower = shape.width * row_stride,
                           .scale_row = params.gate_up.scales.strides[1]};
  const int items = routes * units;
  const int first_prefetching =
      items - kPrefetchedBytes / (kOutputs * segments * kSegmentBytes<Element>);
  // The sums have two buffers, so that one barrier a unit is enough.
  int buffer = 0;
#pragma unroll 1
  for (int item = block_index(); item < items; item += stride, buffer ^= 1) {
    const auto [route, expert] = present.entries[item % routes];
    const int unit = item / routes;
    const int first_row = unit * kOutputs;
    const T* x = params.token<T>(params.routing.top_k.divide(route).quotient);
    SegmentSums* sums = dynamic_shared<SegmentSums>() + buffer * segments;
    const auto locate = [&, expert = expert](int segment) -> Segment {
      const auto scale = [&](int row) {
        return scale_of<Element>(params.gate_up, expert, row, segment);
      };
      return {.weights = params.gate_up.row(expert, first_row) + segment * kSegmentBytes<Element>,
              .vector = x + segment * kSegmentColumns<Element>,
              .scales = {scale(first_row), scale(shape.width + first_row)}};
    };
    bool must_prefetch = item >= first_prefetching;
    multiply_segments<T, Element>(params, strides, segments, sums, locate, [&, expert = expert] {
      if (must_prefetch) prefetch_down<Element>(params, down_segments, expert, units - 1 - unit);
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
template <typename T, typename Element>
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
  const RowStrides strides{.row = row_stride,
                           .to_lower = kRows / 2 * row_stride,
                           .scale_row = params.down.scales.strides[1]};
  auto* sums = dynamic_shared<SegmentSums>();
  const auto locate = [&, token = token](int segment) -> Segment {
    const auto [rank, in_route] = route_segments.divide(segment);
    const auto slot = static_cast<int>(__fns(present, 0, rank + 1));
    const int expert = from_lane(own_expert, slot);
    const auto scale = [&, in_route = in_route](int row) {
      return scale_of<Element>(params.down, expert, row, in_route);
    };
    return {.weights = params.down.row(expert, first_row) + in_route * kSegmentBytes<Element>,
            .vector = activated + (token * shape.top_k + slot) * shape.width +
                      in_route * kSegmentColumns<Element>,
            .scales = {scale(first_row), scale(first_row + kRows / 2)}};
  };
  multiply_segments<T, Element>(params, strides, __popc(present) * route_segments.value(), sums,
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
  const Divisor route_segments(shape.width / shape.k_block_columns());
  with_expert_types(params, [&]<typename T, typename Element>() {
    auto* rows = static_cast<T*>(activated);
    launch<moe_gate_up_by_route<T, Element>>(plan.gate_up, stream, params, route_segments, rows);
    launch<moe_down_by_route<T, Element>>(plan.down, stream, params, Divisor(shape.tokens),
                                          route_segments, rows);
  });
}

}  // namespace onepass
