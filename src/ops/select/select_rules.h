// The bad values that the kernels of select_keys and select_append report.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "runtime/bad_value_log.h"

namespace onepass {

enum class SelectRule : uint8_t {
  kLength,
  kOffset,
  kPage,
  kSlot,
  kSharedSlot,
  kRowOffset,
  kLengthWithoutRows,
  kRowPage,
  kRow,
};

constexpr auto select_rules(std::string_view op) {
  return std::to_array<ValueRule>({
      {op, "seq_lens", "a length that the cache has room for"},
      {op, "cu_seqlens", "an offset within the tokens, and no lower than the one before"},
      {op, "page_table", "a page of cache"},
      {op, "slots", "-1 or a slot of recent"},
      {op, "slots", "a slot that no other request has"},
      {op, "row_offsets", "an offset that leaves each selected index a row"},
      {op, "seq_lens", "a length that row_table covers"},
      {op, "row_table", "a page whose rows lie from 0 to 2^31 - 1"},
      {op, "rows", "-1, or the last row of a pool that cache has a key for"},
  });
}

}  // namespace onepass
