// A warp's copies of keys, from pages of any size, into a swizzled tile of 64.
//
// Finding a key takes a trip to the page table, and several times the instructions of copying it.
// So where pages hold whole *runs* of 16 keys, a warp finds only each run's first, and does so for
// 16 runs at once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "device/async_copy.cuh"
#include "device/warp.cuh"
#include "ops/select/select_keys.h"

namespace onepass {

// This stands in for the first key and scale of a bad page, so that no token that sees the page
// gets a list. Set bits are NaN in every format. Nothing writes it, but StoredKey has no constant
// form. NOLINTNEXTLINE(*-throwing-static-initialization,*-non-const-global-variables)
alignas(16) static __device__ std::array<uint32_t, kIndexChannels / 2> nan_key = [] {
  std::array<uint32_t, kIndexChannels / 2> words{};
  words.fill(UINT32_MAX);
  return words;
}();

inline constexpr int kRunKeys = 16;

// What a warp has found, in shared memory: 16 runs, or else the keys of one.
struct alignas(16) FoundKeys {
  std::array<StoredKey, kRunKeys> firsts;
  std::array<uint8_t, kRunKeys> counts;  // How many keys may be read from there on.
};

// The warp's share of a request's keys: from each `step`, as many as it copies at a time.
struct KeyWalk {
  int request;
  int first;
  int step;
  int end;
};

// With kIsReadOnce, the keys are the first to leave L2.
template <typename Element, int kKeysAtOnce, bool kIsReadOnce>
class KeyCopier {
 public:
  __device__ KeyCopier(const SelectKeysParams& params, FoundKeys& found)
      : params_(params),
        found_(found),
        row_(opaque(lane_index() / kRowLanes)),
        byte_(opaque(lane_index() % kRowLanes * 16)),
        place_(opaque(row_ * 128 + (byte_ % 128 ^ row_ * 16))),
        own_(opaque(lane_index() % kRunKeys)) {}

  // Starts to copy the walk's keys number `turn`. Turns come in order from 0. `rows` and `scales`
  // are the places of the first, and keys past the end become zeros.
  __device__ __forceinline__ void copy(const KeyWalk& walk, int turn, SharedAddress rows,
                                       SharedAddress scales) const {
    const int first = walk.first + turn * walk.step;
    if (params_.cache.has_runs_of(kRunKeys)) [[likely]] {
      const int entry = not_negative(turn) % (kRunKeys / kRuns) * kRuns;
      if (entry == 0)
        find(walk, first + own_ / kRuns * walk.step + own_ % kRuns * kRunKeys, kRunKeys);
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        copy_run(run, rows, scales, [&](int row) { return Place{entry + run, row}; });
      return;
    }
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run) {
      find(walk, first + run * kRunKeys + own_, 1);
      copy_run(run, rows, scales, [](int row) { return Place{row, 0}; });
    }
  }

 private:
  static constexpr int kRuns = kKeysAtOnce / kRunKeys;
  static constexpr int kRowLanes = kIndexChannels * sizeof(Element) / 16;
  static constexpr int kPanelBytes = SelectKeysPlan::kTileKeys * 128;

  // A key is so many rows after one that was found.
  struct Place {
    int entry;
    int row;
  };

  __device__ void find(const KeyWalk& walk, int pool, int most) const {
    int count = min(max(walk.end - pool, 0), most);
    StoredKey key = count > 0 ? params_.cache.key(walk.request, pool) : StoredKey{};
    if (count > 0 && key.channels == nullptr) [[unlikely]] {
      params_.cache.report_page(walk.request, pool, params_.log);
      key = {reinterpret_cast<std::byte*>(&nan_key), reinterpret_cast<float*>(&nan_key)};
      count = 1;
    }
    __syncwarp();
    if (lane_index() < kRunKeys) found_.firsts[own_] = key, found_.counts[own_] = count;
    __syncwarp();
  }

  // The lanes of a row copy it together. Only a constant follows the swizzle, as stream_async
  // needs.
  template <typename PlaceOf>
  __device__ __forceinline__ void copy_run(int run, SharedAddress rows, SharedAddress scales,
                                           PlaceOf place_of) const {
    constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
    const IndexCache& cache = params_.cache;
    const auto row_of = [&](int copy) { return copy * kRowsAtOnce + not_negative(row_); };
    std::array<const std::byte*, kRunKeys / kRowsAtOnce> sources;
    std::array<bool, kRunKeys / kRowsAtOnce> exist;
#pragma unroll
    for (int i = 0; i < kRunKeys / kRowsAtOnce; ++i) {
      const Place place = place_of(row_of(i));
      sources[i] = found_.firsts[place.entry].channels + place.row * cache.keys.strides[1] + byte_;
      exist[i] = place.row < found_.counts[place.entry];
    }
    const Place scaled = place_of(own_);
    const float* scale = found_.firsts[scaled.entry].scale;
    const bool has_scale = scaled.row < found_.counts[scaled.entry];

    if constexpr (kRowLanes > 8) rows += not_negative(byte_) / 128 * kPanelBytes;
#pragma unroll
    for (int i = 0; i < kRunKeys / kRowsAtOnce; ++i) {
      const int row = run * kRunKeys + i * kRowsAtOnce;
      const SharedAddress destination = (rows ^ place_ ^ row % 8 * (128 + 16)) + row / 8 * 1024;
      kIsReadOnce ? stream_async(destination, sources[i], exist[i])
                  : copy_async(destination, sources[i], exist[i]);
    }
    if (std::is_same_v<Element, Float8> && lane_index() < kRunKeys) {
      copy_word_async(scales + (run * kRunKeys + own_) * sizeof(float),
                      scale + scaled.row * cache.scales.strides[1], has_scale);
    }
  }

  const SelectKeysParams& params_;
  FoundKeys& found_;

  // The compiler would work these out again for each tile.
  int row_;    // The lane's, in a run's first copy.
  int byte_;   // The lane's first, in a row.
  int place_;  // Of those bytes, in a swizzled panel.
  int own_;    // The entry that the lane finds, and the row whose scale it copies.
};

}  // namespace onepass
