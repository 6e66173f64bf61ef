// kda_prepare. A block takes 8 heads, and one of two jobs:
//
// - A *tile* is a run of packed tokens, cut without regard to sequences, so skewed lengths cost
//   nothing. It computes the tokens whose whole window lies in x.
// - A *sequence start* computes the first three tokens, which need the history, and stores the new
//   history. One thread thus does all reading and writing of a channel's state, in that order.
#include <array>
#include <type_traits>

#include "core/divisor.h"
#include "device/float_array.cuh"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/activations.h"
#include "ops/delta/audit.cuh"
#include "ops/delta/kda_prepare.h"

namespace onepass {
namespace {

constexpr int kLanesPerHead = kDeltaHeadSize / kVectorSize;
static_assert(kKdaThreads == kKdaHeadsPerBlock * kLanesPerHead);

constexpr int kTile = kKdaTileTokens;
constexpr int kBatch = 4;  // Tokens that are computed together.
constexpr auto kRules = delta_rules("kda_prepare");

// ---- Convolution, SiLU and norm -----------------------------------------------------------------

// The causal convolution of 8 adjacent channels. Sixteen adjacent lanes hold a head.
template <typename T>
class ConvWindow {
 public:
  template <bool kAligned>
  __device__ void load_weights(FloatArray weight, FloatArray bias, int channel) {
    const FloatArray taps = weight.from(int64_t{channel} * kConvWidth);
    taps_ = load_float_vectors<T, kAligned>(
        std::array{taps, taps.from(8), taps.from(16), taps.from(24)});
    if (bias) bias_ = load_float_vectors<T, kAligned>(std::array{bias.from(channel)})[0];
  }

  // Takes the next input without computing an output.
  __device__ void push(const Floats& input) { window_ = {window_[1], window_[2], input}; }

  // Takes the next input, and returns the convolution that ends with it.
  __device__ Floats convolve(const Floats& input) {
    Floats sums = bias_;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        const int index = i * kConvWidth + tap;
        const float value = tap < kHistoryLength ? window_[tap][i] : input[i];
        sums[i] = fmaf(taps_[index / kVectorSize][index % kVectorSize], value, sums[i]);
      }
    }
    push(input);
    return sums;
  }

 private:
  std::array<Floats, kConvWidth> taps_;  // [channel][tap], as stored.
  Floats bias_{};
  std::array<Floats, kHistoryLength> window_{};
};

__device__ void apply_silu(Floats& values) {
#pragma unroll
  for (float& value : values) value = silu_approx(value);
}

// The whole warp calls this together.
template <typename T>
__device__ Vector<T> l2_normalize_head(const Vector<T>& rounded) {
  Floats values = unpack(rounded);
  const float inverse_norm =
      rsqrt_approx(sum_lanes<kLanesPerHead>(sum_of_squares(values)) + kL2NormEps);
#pragma unroll
  for (float& value : values) value *= inverse_norm;
  return pack<T>(values);
}

// A thread's 8 channels.
template <typename T, bool kAligned>
class Channels {
 public:
  // A lane past the last head shadows that head, so that it can take part in shuffles.
  __device__ Channels(const KdaPrepareParams& params, int head_block) : params_(params) {
    const int wanted_head = head_block * kKdaHeadsPerBlock + thread_index() / kLanesPerHead;
    const int head = min(wanted_head, params.heads - 1);
    const int offset = thread_index() % kLanesPerHead * kVectorSize;
    const Strided out = params.output_of<T>(head);
    exists_ = wanted_head == head;
    normalized_ = params.is_normalized(head);
    first_ = head * kDeltaHeadSize + offset;
    out_ = out.at<T>(0, offset);
    out_stride_ = out.strides[0];
  }

  [[nodiscard]] __device__ bool exists() const { return exists_; }
  [[nodiscard]] __device__ int first() const { return first_; }

  [[nodiscard]] __device__ const T* input(int token) const {
    return static_cast<const T*>(params_.x.data) + token * params_.x.strides[0] + first_;
  }

  __device__ void load_weights() {
    window_.template load_weights<kAligned>(params_.weight, params_.bias, first_);
  }

  __device__ void push(const Vector<T>& input) { window_.push(unpack(input)); }

  // Replaces consecutive inputs by their outputs. Each stage takes all of them, for overlap.
  template <size_t kCount>
  __device__ void compute(std::array<Vector<T>, kCount>& vectors) {
    if (params_.activation) {
#pragma unroll
      for (Vector<T>& vector : vectors) {
        Floats values = window_.convolve(unpack(vector));
        apply_silu(values);
        vector = pack<T>(values);
      }
    } else {
#pragma unroll
      for (Vector<T>& vector : vectors) vector = pack<T>(window_.convolve(unpack(vector)));
    }
    if (normalized_) {  // The same for a whole warp, since q and k have an even number of heads.
#pragma unroll
      for (Vector<T>& vector : vectors) vector = l2_normalize_head(vector);
    }
  }

  __device__ void store(int token, const Vector<T>& output) const {
    if (exists_) store_vector<kAligned>(out_ + token * out_stride_, output);
  }

 private:
  const KdaPrepareParams& params_;
  ConvWindow<T> window_;
  T* out_;
  int64_t out_stride_;
  int first_;
  bool exists_;
  bool normalized_;
};

// ---- Tiles --------------------------------------------------------------------------------------

// One bit for each token of a tile. The remaining tokens belong to a sequence start.
struct TokenRoles {
  uint32_t computed;
  uint32_t filled;
  uint32_t bad;  // Those that are filled with NaN, and not with zeros.
};

__device__ TokenRoles find_roles(const KdaPrepareParams& params, int first_token, int count) {
  const int token = first_token + lane_index();
  int start = 0;
  const int sequence = params.offsets.find_last([&](int index) {
    const int offset = params.offsets[index];
    if (offset <= token) start = offset;
    return offset <= token;
  });
  const bool in_tile = lane_index() < count;
  const bool in_sequence = sequence >= 0 && sequence < params.offsets.sequences;
  const int64_t slot = in_sequence ? params.slots[sequence] : -1;
  const bool bad =
      slot < -1 || slot >= params.slot_count || (in_sequence && params.offsets.is_bad(sequence));
  const bool live = slot >= 0 && !bad;
  return {.computed = ballot(in_tile && live && token - start >= kHistoryLength),
          .filled = ballot(in_tile && !live),
          .bad = ballot(bad)};
}

template <typename T, bool kAligned>
__device__ void run_tile(const KdaPrepareParams& params, Channels<T, kAligned>& channels,
                         int first_token) {
  const auto load = [&](int token) {
    return token >= 0 && token < params.offsets.tokens
               ? load_vector<kAligned>(channels.input(token))
               : Vector<T>{};
  };
  std::array<Vector<T>, kHistoryLength> preceding;
  std::array<std::array<Vector<T>, kBatch>, kTile / kBatch> batches;
#pragma unroll
  for (int i = 0; i < kHistoryLength; ++i) preceding[i] = load(first_token - kHistoryLength + i);
#pragma unroll
  for (int i = 0; i < kTile; ++i) batches[i / kBatch][i % kBatch] = load(first_token + i);
  issue_loads_now();
  channels.load_weights();
  const TokenRoles roles =
      find_roles(params, first_token, min(kTile, params.offsets.tokens - first_token));
#pragma unroll
  for (const Vector<T>& input : preceding) channels.push(input);
#pragma unroll
  for (int offset = 0; offset < kTile; offset += kBatch) {
    if (roles.computed >> offset == 0) break;
    auto& vectors = batches[offset / kBatch];
    channels.compute(vectors);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if ((roles.computed >> (offset + i) & 1) != 0)
        channels.store(first_token + offset + i, vectors[i]);
    }
  }
  for (uint32_t rest = roles.filled; rest != 0;) {
    const int token = pop_lowest_bit(rest);
    const uint32_t pair = (roles.bad >> token & 1) != 0 ? pack_pair<T>(NAN, NAN) : 0;
    channels.store(first_token + token, {{pair, pair, pair, pair}});
  }
}

// ---- Sequence starts ----------------------------------------------------------------------------

// The elements of a column of the pool lie `stride` apart.
template <typename T, typename Stored>
__device__ Vector<T> load_history(const Stored* column, int64_t stride) {
  if constexpr (std::is_same_v<Stored, T>) {
    return gather_vector(column, stride);
  } else {
    return pack<T>(unpack(gather_vector(column, stride)));
  }
}

template <typename T, typename Stored>
__device__ void store_history(Stored* column, int64_t stride, const Vector<T>& history) {
  if constexpr (std::is_same_v<Stored, T>) {
    scatter_vector(column, stride, history);
  } else {
    const Floats values = unpack(history);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) column[i * stride] = values[i];
  }
}

template <typename Stored, typename T, bool kAligned>
__device__ void run_sequence_start(const KdaPrepareParams& params, Channels<T, kAligned>& channels,
                                   const ConvSequence& sequence) {
  if (sequence.source < 0) return;
  const Strided& pool = params.conv_states.columns;

  // X[t], where the history continues the sequence to the left.
  const auto input = [&](int t) -> Vector<T> {
    if (t >= sequence.length || (t < 0 && !sequence.has_history)) return {};
    if (t >= 0) return load_vector<kAligned>(channels.input(sequence.start + t));
    return load_history<T>(
        pool.at<const Stored>(sequence.source, channels.first(), kHistoryLength + t),
        pool.strides[1]);
  };
  std::array<Vector<T>, kHistoryLength> old_history;
  std::array<Vector<T>, kHistoryLength> vectors;
  std::array<Vector<T>, kHistoryLength> new_history;
#pragma unroll
  for (int i = 0; i < kHistoryLength; ++i) {
    old_history[i] = input(i - kHistoryLength);
    vectors[i] = input(i);
    new_history[i] = input(sequence.length - kHistoryLength + i);
  }
  channels.load_weights();
#pragma unroll
  for (const Vector<T>& vector : old_history) channels.push(vector);
  channels.compute(vectors);

#pragma unroll
  for (int i = 0; i < kHistoryLength; ++i) {
    if (i < sequence.length) channels.store(sequence.start + i, vectors[i]);
    if (sequence.destination >= 0 && channels.exists()) {
      store_history(pool.at<Stored>(sequence.destination, channels.first(), i), pool.strides[1],
                    new_history[i]);
    }
  }
}

__device__ void audit_sequence(const KdaPrepareParams& params, BadValueLog log, int index, int part,
                               int parts) {
  const DeltaRule destinations = params.dst_slots.elements.data == params.slots.elements.data
                                     ? DeltaRule::kSlots
                                     : DeltaRule::kDstSlots;
  DeltaAudit audit(log);
  audit.expect_offsets(params.offsets, index);
  audit.expect_slot(DeltaRule::kSlots, params.slots, index, params.slot_count);
  audit.expect_slot(destinations, params.dst_slots, index, params.slot_count);

  // A sequence's references are its source and its destination.
  const auto named = [&](int ref) -> NamedSlot {
    return {(ref % 2 == 0 ? params.slots : params.dst_slots)[ref / 2], destinations, ref / 2};
  };
  const auto clash = [&](int /*own*/, int ref) {
    if (ref / 2 == index || params.sequence(index).destination < 0) return false;
    const ConvSequence other = params.sequence(ref / 2);
    if (ref % 2 == 1) return other.destination >= 0;
    return other.source >= 0 && other.has_history && (other.length > 0 || other.destination >= 0);
  };
  audit.expect_unshared({2 * params.offsets.sequences, 2 * index + 1, 1, part, parts}, named,
                        clash);
}

// ---- The kernel ---------------------------------------------------------------------------------

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kKdaThreads, 4)
    kda_prepare_tiles(const __grid_constant__ KdaPrepareParams params, Divisor head_blocks,
                      BadValueLog log) {
  follow_previous_launch();
  const auto [job, head_block] = head_blocks.divide(block_index());
  Channels<T, kAligned> channels(params, head_block);
  // Sequence starts wait on longer chains of loads, so they go first.
  if (job < params.offsets.sequences) {
    const ConvSequence sequence = params.sequence(job);
    params.conv_states.with_type<T>(
        [&]<typename Stored>() { run_sequence_start<Stored>(params, channels, sequence); });
    if (warp_index() == 0) audit_sequence(params, log, job, head_block, head_blocks.value());
  } else {
    run_tile(params, channels, (job - params.offsets.sequences) * kTile);
  }
}

}  // namespace

void kda_prepare_cuda(const KdaPrepareParams& params, const KdaPreparePlan& plan, void* stream) {
  with_activation_type(params.dtype, [&]<typename T>() {
    with_constant<false, true>(plan.kernel == KdaPrepareKernel::kAligned, [&]<bool kAligned>() {
      launch<kda_prepare_tiles<T, kAligned>>(plan.launch, stream, params, Divisor(plan.head_blocks),
                                             BadValueLog(kRules));
    });
  });
}

}  // namespace onepass
