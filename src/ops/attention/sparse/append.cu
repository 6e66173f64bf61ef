// sparse_append. A warp copies a piece of a plain row, or quantises one to FP8. Both load the row
// without waiting for its slot, which leaves one trip to memory before the stores.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/float_array.cuh"
#include "device/fp8_quantize.cuh"
#include "device/launch.cuh"
#include "device/vector.cuh"
#include "device/warp.cuh"
#include "math/fp8.h"
#include "ops/attention/sparse/sparse_append.h"

namespace onepass {
namespace {

// ---- Repeated slots -----------------------------------------------------------------------------

// Lets the last of the tokens that name a slot store its row, with no workspace and no second pass.
//
// A block has a token for each warp. It puts their slots in a hash table in shared memory, and
// looks up those of all later tokens. A launch takes so few tokens, and a block so many of them,
// that this is one batch of loads for each thread. Later launches simply overwrite.
class LastWriters {
 public:
  // Starts the loads. `block` counts those of the run.
  __device__ LastWriters(const SparseAppendParams& params, TokenRun run, int block)
      : params_(params), first_(run.first + block * warps()), end_(run.end) {
    own_ = own_token() < end_ ? params.slots.at(own_token()) : -1;
#pragma unroll
    for (int i = 0; i < TokenRun::kSlotsPerThread; ++i) {
      const void* slot = params.slots.address(later_token(i));
      low_words_[i] = later_token(i) < end_ ? *static_cast<const int32_t*>(slot) : -1;
    }
  }

  // It may lie beyond the run.
  [[nodiscard]] __device__ int own_token() const { return first_ + warp_index(); }

  // Returns the slot that the warp must store its row in, or -1. The whole block calls this once.
  [[nodiscard]] __device__ int own_slot() const {
    __shared__ Table table;  // NOLINT(bugprone-dynamic-static-initializers): it has none.
#pragma unroll 1
    for (int bucket = thread_index(); bucket < kBuckets; bucket += block_size())
      table[bucket] = {.slot = kFree, .last_token = 0};
    __syncthreads();

    const int64_t own = params_.padding.translate(own_);
    const bool has_row = params_.cache.contains(own);
    const auto slot = static_cast<int>(own);
    int own_bucket = 0;
    if (lane_index() == 0 && has_row) own_bucket = insert(table, slot, own_token());
    if (lane_index() == 0 && !has_row && own != -1)
      params_.log.report(SparseAppendRule::kSlot, own_token(), own);
    __syncthreads();

    note_later_writers(table);
    __syncthreads();
    return table[uniform(own_bucket)].last_token == own_token() && has_row ? slot : -1;
  }

 private:
  // The table is so sparse that most slots find their home free.
  static constexpr int kBucketBits = 9;
  static constexpr int kBuckets = 1 << kBucketBits;
  static constexpr int kFree = -1;

  struct alignas(8) Entry {
    int slot;
    int last_token;
  };
  using Table = std::array<Entry, kBuckets>;

  __device__ static int warps() { return block_size() / kWarpSize; }

  [[nodiscard]] __device__ int later_token(int i) const {
    return first_ + warps() + i * block_size() + thread_index();
  }

  __device__ static int home_of(int slot) {
    return static_cast<int>(static_cast<uint32_t>(slot) * 0x9E3779B1 >> (32 - kBucketBits));
  }
  __device__ static int after(int bucket) { return (bucket + 1) & (kBuckets - 1); }

  __device__ static int insert(Table& table, int slot, int token) {
#pragma unroll 1
    for (int bucket = home_of(slot);; bucket = after(bucket)) {
      const int held = atomicCAS(&table[bucket].slot, kFree, slot);
      if (held != kFree && held != slot) continue;
      atomicMax(&table[bucket].last_token, token);
      return bucket;
    }
  }

  // A slot's low word rules out nearly all of them. Only the others are read in full.
  __device__ void note_later_writers(Table& table) const {
    uint32_t suspects = 0;
#pragma unroll
    for (int i = 0; i < TokenRun::kSlotsPerThread; ++i) {
      if (low_words_[i] >= 0 && table[home_of(low_words_[i])].slot != kFree) suspects |= 1U << i;
    }
    while (suspects != 0) {
      const int token = later_token(pop_lowest_bit(suspects));
      const int64_t slot = params_.slots.at(token);
#pragma unroll 1
      for (int bucket = home_of(static_cast<int>(slot)); table[bucket].slot != kFree;
           bucket = after(bucket)) {
        if (table[bucket].slot == slot) atomicMax(&table[bucket].last_token, token);
      }
    }
  }

  const SparseAppendParams& params_;
  int first_;
  int end_;
  int64_t own_;
  std::array<int32_t, TokenRun::kSlotsPerThread> low_words_;  // Of the later tokens' slots.
};

// ---- The norm -----------------------------------------------------------------------------------

// The warp holds a row, and this lane's vector i starts at channel(i).
template <typename T, size_t kVectors, typename Channel>
__device__ void normalize_row(std::array<Vector<T>, kVectors>& vectors, const RowNorm& norm,
                              Channel channel) {
  std::array<StoredFloatVector<T>, kVectors> weights;
  float squares = 0;
#pragma unroll
  for (size_t i = 0; i < kVectors; ++i) {
    if (channel(i) < norm.formula.width) weights[i].load(norm.weight.from(channel(i)));
  }
#pragma unroll
  for (size_t i = 0; i < kVectors; ++i) {
    if (channel(i) < norm.formula.width) squares += sum_of_squares(unpack(vectors[i]));
  }
  const float inverse_rms = norm.formula.inverse_rms(sum_lanes<kWarpSize>(squares));
#pragma unroll
  for (size_t i = 0; i < kVectors; ++i) {
    if (channel(i) >= norm.formula.width) continue;
    vectors[i] = normalize_vector(vectors[i], norm.formula, inverse_rms,
                                  weights[i].unpack(norm.weight.dtype));
  }
}

// ---- The kernels --------------------------------------------------------------------------------

// This many FP8 values make one 16-byte store.
constexpr int kLaneChannels = 2 * kVectorSize;
constexpr int kWarpChannels = kWarpSize * kLaneChannels;
constexpr int kMostThreads = TokenRun::kMostWarps * kWarpSize;

constexpr int kPieceVectors = kAppendPieceChannels / (kWarpSize * kVectorSize);  // For a lane.

// `pieces` are those of one head.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kMostThreads, 1)
    copy_rows(const __grid_constant__ SparseAppendParams params, TokenRun run, Divisor pieces) {
  follow_previous_launch();
  const auto [block_and_head, piece] = pieces.divide(block_index());
  const auto [block, head] = params.kv_heads.divide(block_and_head);
  const auto channel = [piece](int i) {
    return piece * kAppendPieceChannels + (i * kWarpSize + lane_index()) * kVectorSize;
  };
  const LastWriters writers(params, run, block);
  const auto* source = params.rows.at<const T>(min(writers.own_token(), run.end - 1), head);
  std::array<Vector<T>, kPieceVectors> vectors{};
#pragma unroll
  for (int i = 0; i < kPieceVectors; ++i) {
    if (channel(i) < params.width) vectors[i] = load_vector<kAligned>(source + channel(i));
  }
  issue_loads_now();
  if (params.norm) normalize_row(vectors, params.norm, channel);

  const int slot = writers.own_slot();
  if (slot < 0) return;
  std::byte* row = params.cache.body(slot) + head * params.cache.head_stride;
#pragma unroll
  for (int i = 0; i < kPieceVectors; ++i) {
    if (channel(i) < params.width) store_vector(reinterpret_cast<T*>(row) + channel(i), vectors[i]);
  }
}

// Of the group that kLanes adjacent lanes hold.
template <int kLanes>
__device__ float group_scale(const std::array<Floats, 2>& values, bool ue8m0) {
  const float amax = reduce_lanes<kLanes>(largest_magnitude(values), max_or_nan);
  return fp8_scale(amax, kDefaultAmaxFloor, ue8m0);
}

__device__ uint4 encode(const std::array<Floats, 2>& values, float scale) {
  const auto [low, high] = quantize_e4m3(values, {.scale = scale, .divides = true});
  return {low.x, low.y, high.x, high.y};
}

template <onepass_row_format kFormat, bool kAligned>
__global__ void __launch_bounds__(kMostThreads, 1)
    encode_rows(const __grid_constant__ SparseAppendParams params, TokenRun run) {
  constexpr Fp8Layout kLayout = fp8_layout(kFormat);
  constexpr int kGroupLanes = kLayout.group_channels / kLaneChannels;
  follow_previous_launch();
  const LastWriters writers(params, run, block_index());

  // The bfloat16 channels are either the last lanes' own, or a tail beyond the warp's.
  const int channel = lane_index() * kLaneChannels;
  const int tail_channel = kWarpChannels + lane_index() * kVectorSize;
  const bool is_quantized = channel < kLayout.fp8_channels;
  const bool has_tail = tail_channel < kLayout.channels();

  const auto* row = params.rows.at<const BFloat16>(min(writers.own_token(), run.end - 1), 0);
  const auto channel_of = [&](size_t i) {
    return i < 2 ? channel + static_cast<int>(i) * kVectorSize : tail_channel;
  };
  std::array vectors{load_vector<kAligned>(row + channel_of(0)),
                     load_vector<kAligned>(row + channel_of(1)),
                     has_tail ? load_vector<kAligned>(row + channel_of(2)) : Vector<BFloat16>{}};
  issue_loads_now();
  if constexpr (!kAligned && kLayout.channels() > kWarpChannels) {
    // The compiler would keep these elements apart as they were loaded, and run out of registers.
#pragma unroll
    for (Vector<BFloat16>& vector : vectors) {
#pragma unroll
      for (uint32_t& word : vector.words) word = opaque(static_cast<int>(word));
    }
  }
  if (params.norm) normalize_row(vectors, params.norm, channel_of);
  const auto& [low, high, tail] = vectors;

  const int slot = writers.own_slot();
  if (slot < 0) return;
  std::array values{unpack(low), unpack(high)};
  std::byte* body = params.cache.body(slot);
  if (!kLayout.has_scales()) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      float& value = values[i / kVectorSize][i % kVectorSize];
      value = nan_beyond_e4m3(value);
    }
    store_words(body + channel, encode(values, 1));
    return;
  }
  const float scale = group_scale<kGroupLanes>(values, params.ue8m0);
  const auto store_plain = [&](int first, const Vector<BFloat16>& vector) {
    auto* plain = reinterpret_cast<BFloat16*>(body + kLayout.plain_offset);
    store_vector(plain + (first - kLayout.fp8_channels), vector);
  };
  if (is_quantized) {
    store_words(body + channel, encode(values, scale));
  } else {
    store_plain(channel, low);
    store_plain(channel + kVectorSize, high);
  }
  if (has_tail) store_plain(tail_channel, tail);

  if (lane_index() % kGroupLanes != 0) return;
  std::byte* scales = params.cache.scales(slot, kLayout);
  const int group = lane_index() / kGroupLanes;
  if constexpr (kLayout.scales_apart()) {
    scales[group] = is_quantized ? std::byte{to_e8m0(scale)} : std::byte{0};
  } else {
    reinterpret_cast<float*>(scales)[group] = scale;
  }
}

template <bool kAligned>
void append_run(const SparseAppendParams& params, const SparseAppendPlan& plan, TokenRun run,
                void* stream) {
  const Launch& planned = run.end == params.tokens ? plan.last_run : plan.full_run;
  if (plan.kernel == SparseAppendKernel::kCopy) {
    with_activation_type(params.dtype, [&]<typename T>() {
      launch<copy_rows<T, kAligned>>(planned, stream, params, run, plan.pieces);
    });
    return;
  }
  with_fp8_format(params.format, [&]<onepass_row_format kFormat>() {
    launch<encode_rows<kFormat, kAligned>>(planned, stream, params, run);
  });
}

}  // namespace

void sparse_append_cuda(const SparseAppendParams& params, const SparseAppendPlan& plan,
                        void* stream) {
  for (int first = 0; first < params.tokens; first += TokenRun::kMostTokens) {
    const TokenRun run{first, std::min(first + TokenRun::kMostTokens, params.tokens)};
    (plan.aligned ? append_run<true> : append_run<false>)(params, plan, run, stream);
  }
}

}  // namespace onepass
