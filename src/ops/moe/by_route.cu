// moe for few tokens: two kernels, in which each route is a product with a vector.
//
// The time goes into reading the weights. A block multiplies 16 of their rows. Its warps divide the
// rows' *segments*, or K blocks, and leave each segment's sums in shared memory, where one warp
// adds them in order. A warp has four segments on their way at all times, across rows too.
//
// In the gate-up, the 16 rows are 8 of the gate and the same 8 of the up, and the SwiGLU is stored
// in 16 bits. In the down product, a block's segments run through all routes of one token, so it
// also combines them. For FP8 weights, each warp quantises the part of the vector that it needs.
#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <variant>

#include "core/divisor.h"
#include "device/async_copy.cuh"
#include "device/float_array.cuh"
#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/mma.cuh"
#include "device/mxfp4.cuh"
#include "device/pairs.cuh"
#include "device/warp.cuh"
#include "ops/matmul/block_scales.cuh"
#include "ops/moe/moe_plan.h"

namespace onepass {
namespace {

using namespace by_route;

// ---- A warp's product ---------------------------------------------------------------------------

using SegmentSums = std::array<float, kRows>;

// Where one segment's operands are. A segment past the end has no `weights`. In MXFP4, lane l
// answers for the segment's scale l % 4, and has no `weights` if the row ends before that.
struct Segment {
  const std::byte* weights;  // These two are of the first of the upper 8 rows.
  const std::byte* scales;
  const void* vector;
};

// Strides are in bytes.
struct WeightLayout {
  int64_t row;
  int64_t to_lower;   // From the upper 8 rows to the lower.
  int64_t scale_row;  // In MXFP4.
  int64_t to_lower_scales;
  onepass_dtype scale_dtype;  // In FP8.
};

template <typename Element>
constexpr int kSegmentBytes = segment_bytes(std::is_same_v<Element, Float4Pair>);

template <typename Element>
constexpr int kSegmentColumns = sizeof(Element) == 1 ? 128 : 64;

// Segment `index` of an expert's rows from `row` on, and of a vector of so many columns.
template <typename Element, typename T>
__device__ Segment segment_of(const ExpertWeights& matrix, int expert, int row, const T* vector,
                              int columns, int index) {
  Segment segment{.weights = matrix.row(expert, row) + index * kSegmentBytes<Element>,
                  .vector = vector + index * kSegmentColumns<Element>};
  if constexpr (std::is_same_v<Element, Float8>) {
    segment.scales = matrix.block_scales(expert, row / kWeightBlock).address(index);
  } else if constexpr (std::is_same_v<Element, Float4Pair>) {
    // Past the row's end, its last scale multiplies zeros.
    const int wanted = 4 * index + lane_index() % 4;
    const int group = min(wanted, not_negative(columns) / kMxfp4GroupSize - 1);
    if (group != wanted) segment.weights = nullptr;
    segment.scales = matrix.scales.at<const std::byte>(expert, row) + group;
  }
  return segment;
}

template <typename Element>
__device__ bool has_bias(const ExpertWeights& weights) {
  return !std::is_same_v<Element, Float8> && weights.has_bias();
}

// A block's scale as it is stored, so that its load can stay in flight.
class StoredScale {
 public:
  // A branch on the type would end in a conversion, which waits for the load.
  __device__ void load(const void* source, onepass_dtype dtype) {
    asm volatile(
        "{ .reg .pred byte, half, narrow; setp.eq.u32 byte, %2, %3; setp.eq.u32 half, %2, %4;"
        " or.pred narrow, byte, half; @!narrow ld.global.u32 %0, [%1];"
        " @half ld.global.u16 %0, [%1]; @byte ld.global.u8 %0, [%1]; }"
        : "=r"(bits_)
        : "l"(source), "r"(static_cast<int>(dtype)), "n"(int{ONEPASS_UINT8}),
          "n"(int{ONEPASS_BFLOAT16}));
  }

  [[nodiscard]] __device__ float value(onepass_dtype dtype) const {
    const auto stored = std::bit_cast<std::array<uint16_t, 2>>(bits_);
    return is_narrow(dtype) ? load_narrow_scale(stored.data(), dtype) : float_of(bits_);
  }

 private:
  uint32_t bits_ = 0;
};

// Multiplies *batches* of four segments, each of which is known to 8 adjacent lanes. The weights
// pass through a stage of shared memory for each segment, which the next batch refills at once.
//
// A segment is two *pieces*, of which a lane takes 16 bytes in each of two rows. In MXFP4 the 16
// bytes are one scale's codes, and their halves are the lane's part of both pieces. The order
// within a piece does not matter, as long as the vector has the same. B's column n holds the
// vector's piece n, so that B is loaded once and by all lanes, and the product with piece n of the
// weights keeps only that column.
template <typename T, typename Element>
class SegmentProduct {
 public:
  __device__ SegmentProduct(const WeightLayout& layout, const Fp8Options& options)
      : layout_(layout),
        options_(options),
        stages_(shared_address(dynamic_shared<char>(warp_index() * kWarpSegments * kStageBytes))) {}

  // Loads return in order, so a batch's small ones should precede its weights.
  __device__ void load_scales(const Segment& own) {
    next_weights_ = own.weights;
    // Even lanes have the scale of the upper rows, and odd ones that of the lower.
    if (kFp8 && own.weights != nullptr)
      next_scale_.load(own.scales + lane_index() % 2 * layout_.to_lower_scales,
                       layout_.scale_dtype);
    // A segment past the end has the last one's scales.
#pragma unroll
    for (int i = 0; kMxfp4 && i < kWarpSegments; ++i) {
      const std::byte* upper =
          pointer_from_lane(own.scales, lane_for(i)) + lane_index() / 4 * layout_.scale_row;
      next_exponents_[2 * i] = std::to_integer<uint32_t>(*upper);
      next_exponents_[2 * i + 1] = std::to_integer<uint32_t>(upper[layout_.to_lower_scales]);
    }
  }

  // A block that stays with one route, and a warp with one batch of it, need their vector once.
  __device__ void load_vector_piece(const Segment& own) {
    const void* wanted = own.weights != nullptr ? own.vector : nullptr;
    is_vector_new_ = any_lane(wanted != vector_source_);
    vector_source_ = wanted;
    if (!is_vector_new_) return;
    const int part = kMxfp4 ? lane_index() % 4 * 2 + lane_index() / 4 % 2 : lane_index() % 8;
    const T* source = static_cast<const T*>(wanted) + part * kVectors * kVectorSize;
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      next_vector_[i] = wanted != nullptr ? load_vector(source + i * kVectorSize) : Vector<T>{};
  }

  __device__ void copy_first_weights() const {
#pragma unroll
    for (int segment = 0; segment < kWarpSegments; ++segment) copy_weights(segment);
  }

  // Multiplies the batch that has been loaded. `sums` has a place for each segment that exists.
  // `next` is the following batch, if there is one.
  __device__ void multiply(SegmentSums* sums, int segments, const std::optional<Segment>& next) {
    if (is_vector_new_) prepare_vector();
    const float factor = vector_scale_ * next_scale_.value(layout_.scale_dtype);
    const auto exponents = next_exponents_;
    if (next) {
      load_scales(*next);
      load_vector_piece(*next);
    } else {
      next_weights_ = nullptr;
    }

    std::array<float, 2> own_sums{};  // Of segment lane % 4, in row lane / 4 and 8 rows below.
#pragma unroll
    for (int segment = 0; segment < kWarpSegments; ++segment) {
      const Weights weights = take_weights(segment);
#pragma unroll
      for (int piece = 0; piece < 2; ++piece) {
        const FragmentC product =
            multiply_piece(weights, piece, {exponents[2 * segment], exponents[2 * segment + 1]});
        if (lane_index() % 4 != segment) continue;
        own_sums[0] += product[piece];
        own_sums[1] += product[2 + piece];
      }
    }
    const int segment = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (kFp8) own_sums[half] *= from_lane(factor, 8 * segment + half);
      if (segment < segments) sums[segment][8 * half + lane_index() / 4] = own_sums[half];
    }
  }

 private:
  static constexpr bool kFp8 = std::is_same_v<Element, Float8>;
  static constexpr bool kMxfp4 = std::is_same_v<Element, Float4Pair>;
  static constexpr int kRowBytes = kSegmentBytes<Element>;
  static constexpr int kStageBytes = kRows * kRowBytes;
  static constexpr int kLoads = kRowBytes / 64;                 // In a row of a segment.
  static constexpr int kSteps = kSegmentColumns<Element> / 32;  // Of 16 columns, in a piece.
  static constexpr int kVectors = kSteps / 2;

  using Operand = std::array<FragmentB, kSteps>;
  using Weights = std::array<std::array<uint4, 2>, kLoads>;  // The upper row and the lower.

  // The lane that knows this lane's part of a batch's segment.
  __device__ static int lane_for(int segment) {
    return 8 * segment + (kMxfp4 ? lane_index() % 4 : 0);
  }

  // Odd rows of 128 bytes have their halves swapped, so that two rows' pieces fill the banks.
  [[nodiscard]] __device__ SharedAddress place(int row, int byte) const {
    return (stages_ + row * kRowBytes + byte) ^ (kLoads == 2 ? row % 2 * 64 : 0);
  }

  __device__ void copy_weights(int segment) const {
    constexpr int kRowLanes = kRowBytes / 16;
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
    const std::byte* first = pointer_from_lane(next_weights_, lane_for(segment));
    const int row = lane_index() / kRowLanes;
    const int byte = lane_index() % kRowLanes * 16;
    const std::byte* own = first + row * layout_.row + byte;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      stream_async(place(row, byte) + segment * kStageBytes + i * kRowBytes,
                   own + i % 8 * layout_.row + i / 8 * layout_.to_lower, first != nullptr);
    }
    commit_copies();
  }

  // Reads a stage, and starts to refill it.
  [[nodiscard]] __device__ Weights take_weights(int segment) const {
    wait_for_copies<kWarpSegments - 1>();
    __syncwarp();
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      weights[i / 2][i % 2] =
          load_shared_words<uint4>(place(lane_index() / 4, i / 2 * 64 + lane_index() % 4 * 16) +
                                   segment * kStageBytes + i % 2 * kStageBytes / 2);
    }
    __syncwarp();
    if (any_lane(next_weights_ != nullptr)) {
      copy_weights(segment);
    } else {
      commit_copies();
    }
    return weights;
  }

  // FP8 codes are exact in float16.
  __device__ void prepare_vector() {
    if constexpr (kFp8) {
      const std::array values{unpack(next_vector_[0]), unpack(next_vector_[1])};
      const GroupScale scaling =
          options_.scale_for(reduce_lanes<8>(largest_magnitude(values), max_or_nan));
      const auto [low, high] = quantize_e4m3(values, scaling);
      vector_ = {widened(low.x), widened(low.y), widened(high.x), widened(high.y)};
      vector_scale_ = scaling.scale;
    } else {
      vector_ = std::bit_cast<Operand>(next_vector_);
    }
  }

  __device__ static FragmentB widened(uint32_t codes) {
    const uint2 pairs = dequantize_e4m3(codes);
    return {pairs.x, pairs.y};
  }

  // Of the upper row or the lower.
  [[nodiscard]] __device__ FragmentB weight_step(uint4 row, uint32_t exponent, int piece,
                                                 int step) const {
    const auto words = std::bit_cast<std::array<uint32_t, 4>>(row);
    if constexpr (kMxfp4) {
      const uint32_t codes = words[piece * 2 + step / 2] >> step % 2 * 16;
      return std::bit_cast<FragmentB>(Mxfp4Scale<T>(exponent).dequantize(table_.biased(codes)));
    } else if constexpr (kFp8) {
      return widened(words[step]);
    } else {
      return {words[2 * step], words[2 * step + 1]};
    }
  }

  [[nodiscard]] __device__ FragmentC multiply_piece(const Weights& weights, int piece,
                                                    std::array<uint32_t, 2> exponents) const {
    const auto& rows = weights[piece * kLoads / 2];
    FragmentC product{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const FragmentB upper = weight_step(rows[0], exponents[0], piece, step);
      const FragmentB lower = weight_step(rows[1], exponents[1], piece, step);
      mma<std::conditional_t<kFp8, Float16, T>>(product, {upper[0], lower[0], upper[1], lower[1]},
                                                vector_[step]);
    }
    return product;
  }

  const WeightLayout& layout_;
  const Fp8Options& options_;
  SharedAddress stages_;
  std::conditional_t<kMxfp4, Mxfp4Table, std::monostate> table_;
  Operand vector_{};
  float vector_scale_ = 0;
  const void* vector_source_ = nullptr;
  bool is_vector_new_ = false;

  // Of the batch whose loads have been started.
  const std::byte* next_weights_ = nullptr;
  StoredScale next_scale_;
  std::array<uint32_t, 2 * kWarpSegments> next_exponents_{};
  std::array<Vector<T>, kVectors> next_vector_{};
};

// A warp's batches start at these segments.
__device__ int first_batch() { return uniform_warp_index() * kWarpSegments; }
__device__ int batch_stride() { return block_size() / kWarpSize * kWarpSegments; }

// This lane's segment of the batch from `first` on. All lanes of the warp call locate(segment).
template <typename Locate>
__device__ Segment own_segment(int first, int segments, Locate locate) {
  const int own = first + lane_index() / 8;
  Segment segment = locate(min(own, segments - 1));
  if (own >= segments) segment.weights = nullptr;
  return segment;
}

// The segments' sums follow the warps' stages.
template <typename Element>
__device__ SegmentSums* segment_sums() {
  return dynamic_shared<SegmentSums>(batch_stride() * kRows * kSegmentBytes<Element>);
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

// The first warp's lanes load the biases of a unit's 16 rows.
template <typename T, typename Element>
__device__ StoredFloat<T> load_gate_up_bias(const MoeParams& params, int expert, int first_row) {
  StoredFloat<T> bias;
  if (has_bias<Element>(params.gate) && warp_index() == 0) {
    const int row = late_lane_index() % kRows;
    const ExpertWeights& half = row < kRows / 2 ? params.gate : params.up;
    bias.load(half.bias(expert, first_row + row % (kRows / 2)));
  }
  return bias;
}

// Persistent blocks take *units* in turn: 8 outputs of one present route. Adjacent blocks have the
// same unit of different routes, so that routes which share an expert meet its weights in L2. Where
// there are enough blocks, each stays with one route.
template <typename T, typename Element>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 3)
    moe_gate_up_by_route(const __grid_constant__ MoeParams params, int segments, T* activated) {
  constexpr int kOutputs = kRows / 2;
  __shared__ PresentRoutes present;
  const MoeShape& shape = params.shape;
  follow_previous_launch();
  if (warp_index() == 0) present.list(params.routing, shape.tokens * shape.top_k);
  __syncthreads();

  const int routes = present.count;
  if (routes == 0) return;
  const auto blocks = static_cast<int>(gridDim.x);
  const int stride = blocks >= routes ? blocks / routes * routes : blocks;
  const int units = shape.width / kOutputs;
  const int items = routes * units;
  if (block_index() >= min(stride, items)) return;

  const WeightLayout layout{
      .row = params.gate.rows.strides[1],
      .to_lower = params.up.row(0, 0) - params.gate.row(0, 0),
      .scale_row = params.gate.scales.strides[1],
      .to_lower_scales = params.up.row_scales(0, 0) - params.gate.row_scales(0, 0),
      .scale_dtype = params.gate.scale_dtype};
  const auto batch_of = [&](int item, int first) {
    const int unit = item / routes;
    const auto [route, expert] = present.entries[item - unit * routes];
    const int first_row = unit * kOutputs;
    const T* x = params.token<T>(params.routing.top_k.divide(route).quotient);
    return own_segment(first, segments, [&, expert = expert](int segment) {
      return segment_of<Element>(params.gate, expert, first_row, x, shape.hidden, segment);
    });
  };
  SegmentProduct<T, Element> product(layout, params.fp8);
  const Segment own = batch_of(block_index(), first_batch());
  product.load_scales(own);
  product.load_vector_piece(own);
  product.copy_first_weights();

  // The sums have two buffers, so that one barrier a unit is enough.
  int buffer = 0;
#pragma unroll 1
  for (int item = block_index(); item < items; item += stride, buffer ^= 1) {
    SegmentSums* sums = segment_sums<Element>() + buffer * segments;
#pragma unroll 1
    for (int first = first_batch(); first < segments; first += batch_stride()) {
      const bool ends_unit = first + batch_stride() >= segments;
      std::optional<Segment> next;
      if (!ends_unit || item + stride < items) {
        next = batch_of(ends_unit ? item + stride : item,
                        ends_unit ? first_batch() : first + batch_stride());
      }
      product.multiply(sums + first, segments - first, next);
    }
    const int unit = item / routes;
    const auto [route, expert] = present.entries[item - unit * routes];
    const int first_row = unit * kOutputs;
    const StoredFloat<T> bias = load_gate_up_bias<T, Element>(params, expert, first_row);
    __syncthreads();
    if (warp_index() != 0) continue;
    const float gate = round_to<T>(add_segments(sums, segments, lane_index() % kRows) +
                                   bias.value(params.gate.bias_dtype));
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
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 3)
    moe_down_by_route(const __grid_constant__ MoeParams params, Divisor tokens,
                      Divisor route_segments, const T* activated) {
  const MoeShape& shape = params.shape;
  const auto [unit, token] = tokens.divide(block_index());
  const int first_row = unit * kRows;
  const bool has_slot = lane_index() < shape.top_k;  // Lane j looks at slot j.
  const int own_expert = has_slot ? params.routing.expert(token, lane_index()) : -1;
  const float own_weight = has_slot ? params.routing.weight(token, lane_index()) : 0;
  const uint32_t present = ballot(own_expert >= 0);
  // And now at the jth route that is present, if there are so many.
  const auto slot_by_rank = static_cast<int>(__fns(present, 0, lane_index() + 1) % kWarpSize);
  const float weight_by_rank = from_lane(own_weight, slot_by_rank);

  // In FP8, all 16 rows have one scale.
  const int64_t row_stride = params.down.rows.strides[1];
  const int64_t scale_row = std::is_same_v<Element, Float8> ? 0 : params.down.scales.strides[1];
  const WeightLayout layout{.row = row_stride,
                            .to_lower = kRows / 2 * row_stride,
                            .scale_row = scale_row,
                            .to_lower_scales = kRows / 2 * scale_row,
                            .scale_dtype = params.down.scale_dtype};
  SegmentSums* sums = segment_sums<Element>();
  const auto locate = [&, token = token](int segment) -> Segment {
    const auto [rank, in_route] = route_segments.divide(segment);
    const int slot = from_lane(slot_by_rank, rank);
    const int expert = from_lane(own_expert, slot);
    const T* vector = activated + (token * shape.top_k + slot) * shape.width;
    return segment_of<Element>(params.down, expert, first_row, vector, shape.width, in_route);
  };
  const int segments = __popc(present) * route_segments.value();
  if (first_batch() < segments) {
    SegmentProduct<T, Element> product(layout, params.fp8);
    const Segment own = own_segment(first_batch(), segments, locate);
    product.load_scales(own);
    product.copy_first_weights();
    follow_previous_launch();
    product.load_vector_piece(own);
#pragma unroll 1
    for (int first = first_batch(); first < segments; first += batch_stride()) {
      std::optional<Segment> next;
      if (first + batch_stride() < segments)
        next = own_segment(first + batch_stride(), segments, locate);
      product.multiply(sums + first, segments - first, next);
    }
  } else {
    follow_previous_launch();
  }
  __shared__ std::array<int, kWarpSize> experts;  // By rank, for the biases.
  if (has_bias<Element>(params.down) && uniform_warp_index() == 0)
    experts[lane_index()] = from_lane(own_expert, slot_by_rank);
  const int row = lane_index() % kRows;
  const float shared = params.shared && warp_index() == 0
                           ? to_float(params.shared.row<const T, true>(token)[first_row + row])
                           : 0;
  __syncthreads();

  // Each route's sum replaces that of its first segment.
  const int routes = route_segments.divide(segments).quotient;
#pragma unroll 1
  for (int route = thread_index() / kRows; route < routes; route += block_size() / kRows) {
    StoredFloat<T> bias;
    if (has_bias<Element>(params.down))
      bias.load(params.down.bias(experts[route], first_row + row));
    SegmentSums* own = sums + route * route_segments.value();
    (*own)[row] = round_to<T>(add_segments(own, route_segments.value(), row) +
                              bias.value(params.down.bias_dtype));
  }
  __syncthreads();
  if (warp_index() != 0) return;
  float routed = 0;
#pragma unroll 4
  for (int route = 0; route < routes; ++route)
    routed =
        fmaf(from_lane(weight_by_rank, route), sums[route * route_segments.value()][row], routed);
  __syncwarp();  // The result may replace `shared`, which two lanes read.
  if (lane_index() < kRows)
    params.out.row<T, true>(token)[first_row + row] = from_float<T>(params.finish(routed, shared));
}

}  // namespace

void moe_by_route_cuda(const MoeParams& params, const MoePlan& plan, void* activated,
                       void* stream) {
  const MoeShape& shape = params.shape;
  const Divisor route_segments(shape.k_blocks(shape.width));
  with_expert_types(params, [&]<typename T, typename Element>() {
    auto* rows = static_cast<T*>(activated);
    launch<moe_gate_up_by_route<T, Element>>(plan.gate_up, stream, params,
                                             shape.k_blocks(shape.hidden), rows);
    launch<moe_down_by_route<T, Element>>(plan.down, stream, params, Divisor(shape.tokens),
                                          route_segments, rows);
  });
}

}  // namespace onepass
