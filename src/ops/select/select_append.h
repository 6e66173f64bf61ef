// The checked form of select_append, its plan and its backends.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/formats.h"
#include "math/fp8.h"
#include "ops/common/slots.h"
#include "ops/select/index_cache.h"
#include "runtime/gpu.h"

namespace onepass {

// A token's two rows. Without gates, the second is null.
template <typename T>
struct KeyAndGate {
  T* key;
  T* gate;
};

// A request with its slot of `recent`.
struct AppendingRequest : Request {
  int slot;
};

struct SelectAppendParams {
  Requests requests;
  IndexCache cache;
  Rows keys;
  Rows gates;
  FloatArray position_bias;
  FloatArray norm_weight;
  FloatArray norm_bias;
  Strided recent_keys;  // [slot, place]. They are already normalised.
  Strided recent_gates;
  Slots slots;
  Integers token_rows;
  int cache_rows;
  int slot_count;
  int places;  // 0 without `recent`.
  float eps;
  onepass_dtype dtype;
  Fp8Options fp8;
  bool hadamard;
  BadValueLog log;

  [[nodiscard]] ONEPASS_INLINE int64_t slot_of(int request) const {
    return slots ? slots[request] : request;
  }

  // Padding and bad requests come back with a length of 0.
  [[nodiscard]] ONEPASS_INLINE AppendingRequest with_slot(const Request& request) const {
    if (request.length <= 0 || !request.has_tokens()) return {};
    const int64_t slot = slot_of(request.index);
    if (slot < 0 || slot >= slot_count) return {};
    return {request, static_cast<int>(slot)};
  }

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE KeyAndGate<T> recent_rows(const AppendingRequest& request,
                                                         int position) const {
    const int place = position % places;
    return {recent_keys.at<T>(request.slot, place),
            gates ? recent_gates.at<T>(request.slot, place) : nullptr};
  }

  // A token's rows: in the call's inputs if it is new, and otherwise in `recent`.
  template <typename T>
  [[nodiscard]] ONEPASS_INLINE KeyAndGate<const T> rows(const AppendingRequest& request,
                                                        int position) const {
    if (!request.is_new(position)) return recent_rows<const T>(request, position);
    const int token = request.token(position);
    return {keys.row<const T>(token), gates ? gates.row<const T>(token) : nullptr};
  }

  // The new token that completes a pool.
  [[nodiscard]] ONEPASS_INLINE int last_token(const Request& request, int pool) const {
    return request.token((pool + 1) * requests.pool_size.value() - 1);
  }

  // The key whose pool ends at a row of the attention's cache, or -1 if there is none.
  [[nodiscard]] ONEPASS_INLINE int key_ending_at(int64_t row) const {
    if (row < 0 || row > INT32_MAX) return -1;
    const auto [key, member] = requests.pool_size.divide(static_cast<int>(row));
    return member == requests.pool_size.value() - 1 && key < cache_rows ? key : -1;
  }

  // Where the key of a pool that a new token completes goes. It has no place if a value is bad, or
  // if that token's row is -1.
  [[nodiscard]] ONEPASS_INLINE StoredKey destination(const Request& request, int pool) const {
    if (!token_rows) return cache.key(request.index, pool);
    const int key = key_ending_at(token_rows[last_token(request, pool)]);
    return key >= 0 ? cache.at_row(key) : StoredKey{};
  }

  // The new tokens from this position on go to `recent`.
  [[nodiscard]] ONEPASS_INLINE int first_kept_position(const AppendingRequest& request) const {
    return std::max(request.first_new_position(), request.length - places);
  }
};

// The grid's first blocks look for a slot that two requests have. The others have a warp for each
// request and for each token.
struct SelectAppendPlan {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * 32;
  static constexpr int kSlotsPerBlock = 1 << 15;

  int checking_blocks;
  Launch launch;
};

void select_append_cpu(const SelectAppendParams& params);
void select_append_cuda(const SelectAppendParams& params, const SelectAppendPlan& plan,
                        void* stream);

}  // namespace onepass
