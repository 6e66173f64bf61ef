// Brings K and V tiles from the cache into shared memory by cp.async, for prefill_sm80.cu.
//
// One thread looks up each row, a step ahead, and leaves its address in a table. So the copies are
// the same few instructions for any layout of the cache, with no branch to part them from the
// products. Rows that the request does not see may hold NaN, so they arrive as zeros, as do a
// head's padding channels.
//
// A thread owns the same 16-byte vectors of every tile. With an 8-bit cache, the 16 codes of a
// *pair* of adjacent vectors land in the first, and the pair's two lanes dequantise them in place.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/async_copy.cuh"
#include "device/pairs.cuh"
#include "device/swizzle.cuh"
#include "ops/attention/gqa/prefill_config_sm80.cuh"

namespace onepass {

// The whole block calls each method.
template <typename Variant>
class MmaTileLoader {
 public:
  __device__ MmaTileLoader(const GqaParams& params, const PrefillWorkTile& work)
      : params_(params), work_(work) {
    constexpr int kBeyondAnyRow = 2 * Variant::kSize;
    const int first_code = is_second_of_pair() ? kBeyondAnyRow : channel(0);
    first_byte_ = opaque(is_quantized() ? first_code : 2 * channel(0));
  }

  // Fills a step's table. The step after the last has no rows.
  __device__ void look_up(int step) const {
    const int thread = thread_index();
    if (thread >= 2 * kKeys) return;
    const GqaRequest& request = work_.request;
    const int slot = work_.first_key + step * kKeys + thread % kKeys;
    const SlotRange valid = params_.visible(request, 0, request.tokens - 1);
    const CacheLocation place =
        step < work_.steps ? params_.cache.locate(request.batch, slot, valid) : CacheLocation{};
    Smem::get().cache_rows[step & 1][thread] =
        params_.cache.row(static_cast<Operand>(thread / kKeys), place, work_.kv_head);
  }

  // Starts a tile's copies. A barrier must lie between look_up() and this, and between the last
  // read of the buffer and this.
  __device__ void copy(Operand operand, int step) const {
    const int pass_bytes = is_quantized() ? kPassChannels : 2 * kPassChannels;
    std::array<const std::byte*, kDown> rows;
#pragma unroll
    for (int down = 0; down < kDown; ++down) rows[down] = cache_row(operand, step, down);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const std::byte* source = rows[i / kAcross];
      const int byte = first_byte_ + i % kAcross * pass_bytes;
      copy_async(first_vector(operand) + offset_of(i), source + byte,
                 source != nullptr && byte + 16 <= params_.cache.row_bytes);
    }
  }

  // Completes the thread's part of the tile in flight. A barrier then makes the tile readable.
  __device__ void finish(Operand operand, int step) const {
    wait_for_all_copies();
    if (is_quantized()) [[unlikely]]
      dequantize(operand, step);
  }

 private:
  using Smem = Variant::Smem;
  static constexpr int kKeys = Smem::kKeys;

  // In a *pass*, the block takes a vector to a thread, and whole 128-byte lines of each row.
  static constexpr int kRowLanes = std::max(MmaPrefillShape::kThreads / kKeys, 8);
  static constexpr int kPassRows = MmaPrefillShape::kThreads / kRowLanes;
  static constexpr int kPassChannels = kRowLanes * kVectorSize;
  static constexpr int kDown = kKeys / kPassRows;
  static constexpr int kAcross = Variant::kSize / kPassChannels;
  static constexpr int kVectors = kDown * kAcross;  // Of a thread, across and then down.

  __device__ static int first_row() { return thread_index() / kRowLanes; }

  __device__ static int channel(int i) {
    return thread_index() % kRowLanes * kVectorSize + i % kAcross * kPassChannels;
  }

  __device__ static bool is_second_of_pair() { return thread_index() % 2 == 1; }

  __device__ static SharedAddress first_vector(Operand operand) {
    return Smem::tile(operand) + swizzled_offset<kKeys>(first_row(), channel(0));
  }

  // From the thread's first vector to its ith.
  __device__ static uint32_t offset_of(int i) {
    return swizzled_offset<kKeys>(i / kAcross * kPassRows, i % kAcross * kPassChannels);
  }

  // Null for a row of zeros.
  __device__ static const std::byte* cache_row(Operand operand, int step, int down) {
    const int row = first_row() + down * kPassRows;
    return Smem::get().cache_rows[step & 1][static_cast<int>(operand) * kKeys + row];
  }

  [[nodiscard]] __device__ bool is_quantized() const { return params_.cache.is_quantized(); }

  __device__ void dequantize(Operand operand, int step) const {
    // The swizzle keeps a pair's vectors within 32 bytes, in either order.
    const SharedAddress own = first_vector(operand);
    const SharedAddress own_codes = is_second_of_pair() ? (own ^ 16) + 8 : own;
    std::array<uint2, kVectors> codes;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      codes[i] = load_shared_words<uint2>(own_codes + offset_of(i));
    __syncwarp();

    // A row may end in half a pair, which copy() leaves out.
    if (params_.cache.row_bytes % 16 != 0) [[unlikely]] {
      const int last = opaque(params_.cache.row_bytes) - kVectorSize;  // Not to be hoisted.
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const std::byte* row = cache_row(operand, step, i / kAcross);
        if (row != nullptr && channel(0) == last - i % kAcross * kPassChannels)
          codes[i] = *reinterpret_cast<const uint2*>(row + last);
      }
    }

    with_dequantizer<typename Variant::Element>(params_.cache.dtype, [&](auto widen) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint2 low = widen(codes[i].x);
        const uint2 high = widen(codes[i].y);
        store_shared(own + offset_of(i), uint4{low.x, low.y, high.x, high.y});
      }
    });
  }

  const GqaParams& params_;
  const PrefillWorkTile& work_;
  int first_byte_;  // In a row of the cache, of what the thread copies.
};

}  // namespace onepass
