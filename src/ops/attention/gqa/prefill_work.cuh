// The pieces into which the prefill kernel divides its work.
#pragma once

#include <cstdint>

#include "ops/attention/gqa/gqa_plan.h"

namespace onepass {

// One share of an item. Row r of a request is head r % group of its token r / group.
struct PrefillItem {
  GqaRequest request;
  int kv_head;
  int first_row;
  int rows;       // That exist, padding included. None marks the end of a block's work.
  int real_rows;  // Those before any padding.
  int first_key;
  int steps;
  int share;
  int shares;
  int first_result;  // In the workspace, if there are several shares.
};

struct TokenHead {
  int token;
  int head;
};

__device__ inline TokenHead identify_row(const GqaParams& params, const PrefillPlan& plan,
                                         const PrefillItem& item, int row) {
  const auto [token, head] = plan.group.divide(item.first_row + row);
  return {token, item.kv_head * params.attention.group + head};
}

// A request's part of the work. Each share of each of its items has a number.
struct RequestWork {
  GqaRequest request;
  int row_tiles;
  int steps;  // Of its longest item, roughly.
  int shares;
  int section_heads;  // The KV heads whose items run side by side.
  uint32_t first_number;
  uint32_t numbers;
  int first_result;
};

// Where the search for the block's next item stands. The loaders have no registers to spare for it.
struct ScheduleCursor {
  struct Counts {
    uint32_t numbers;
    int results;
  };

  int share_length;
  int longest;
  int last_rank;

  // The search takes 32 requests at a time, once for each rank.
  int rank;
  int first_request;
  Counts before;
  Counts after;
  bool has_looked;  // At those 32, so that `after` is known.
  RequestWork found;
};

}  // namespace onepass
