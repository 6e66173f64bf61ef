// The indexer's cache and the requests of a batch, as select_keys and select_append see them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "core/call.h"
#include "core/views.h"
#include "ops/common/packed_offsets.h"
#include "ops/common/value_checker.h"
#include "ops/select/select_rules.h"

namespace onepass {

inline constexpr int kIndexChannels = 128;

struct PageTable {
  struct Place {
    int64_t page;  // As the table has it.
    int row;
  };

  Integers pages;
  int columns;
  Divisor page_size;

  ONEPASS_INLINE explicit operator bool() const { return static_cast<bool>(pages); }

  // `index` is not negative. Past the table's end, the page is -1.
  [[nodiscard]] ONEPASS_INLINE Place find(int request, int index) const {
    const auto [column, row] = page_size.divide(index);
    return {column < columns ? pages.at(request * columns + column, request) : -1, row};
  }

  // The entry that find() reads, in row-major order.
  [[nodiscard]] ONEPASS_INLINE int element_of(int request, int index) const {
    return request * columns + page_size.divide(index).quotient;
  }
};

// Both pointers are null if there is no such key. The scale is also null unless the cache is FP8.
struct StoredKey {
  std::byte* channels;
  float* scale;
};

// Without a page table, a request has one page.
struct IndexCache {
  Strided keys;    // [page, row], in bytes.
  Strided scales;  // In floats.
  PageTable table;
  Divisor page_size;  // It differs from the table's if that counts the rows in other pages.
  int pages;          // Of the table's size.
  int capacity;       // Of a request.
  onepass_dtype dtype;

  [[nodiscard]] ONEPASS_INLINE bool is_fp8() const { return dtype == ONEPASS_FLOAT8_E4M3; }

  // Whether each aligned run of so many keys, a power of two, lies within a page.
  [[nodiscard]] ONEPASS_INLINE bool has_runs_of(unsigned keys) const {
    return !table || (table.page_size.value() | page_size.value()) % keys == 0;
  }

  // `pool` is below the capacity.
  [[nodiscard]] ONEPASS_INLINE StoredKey key(int request, int pool) const {
    const auto [page, row] = table ? table.find(request, pool) : PageTable::Place{request, pool};
    if (page < 0 || page >= pages) return {};
    if (table.page_size.value() == page_size.value()) return in_page(static_cast<int>(page), row);
    return at_row(static_cast<int>(page) * table.page_size.value() + row);
  }

  // `row` counts through all pages.
  [[nodiscard]] ONEPASS_INLINE StoredKey at_row(int row) const {
    const auto [page, row_in_page] = page_size.divide(row);
    return in_page(page, row_in_page);
  }

  [[nodiscard]] ONEPASS_INLINE StoredKey in_page(int page, int row) const {
    return {keys.at<std::byte>(page, row), is_fp8() ? scales.at<float>(page, row) : nullptr};
  }

#ifdef __CUDACC__
  // For a pool that has no key.
  __device__ void report_page(int request, int pool, const BadValueLog& log) const {
    log.report(SelectRule::kPage, table.element_of(request, pool), table.find(request, pool).page);
  }
#endif
};

// The call's tokens from `start` up to `end` are a request's newest.
struct Request {
  int index;
  int start;
  int end;
  int length;  // 0 if it is padding, and -1 if its length or an offset is bad.

  [[nodiscard]] ONEPASS_INLINE bool is_bad() const { return length < 0; }
  [[nodiscard]] ONEPASS_INLINE bool has_tokens() const { return end > start; }

  // Negative for padding.
  [[nodiscard]] ONEPASS_INLINE int position(int token) const { return length - (end - token); }

  [[nodiscard]] ONEPASS_INLINE int token(int position) const { return end - (length - position); }
  [[nodiscard]] ONEPASS_INLINE bool is_new(int position) const { return token(position) >= start; }

  [[nodiscard]] ONEPASS_INLINE int first_new_position() const {
    return std::max(position(start), 0);
  }
};

struct Requests {
  PackedOffsets offsets;
  Divisor tokens_each;  // Without cu_seqlens.
  Integers seq_lens;
  Divisor pool_size;
  int max_length;

  [[nodiscard]] ONEPASS_INLINE int count() const { return offsets.sequences; }
  [[nodiscard]] ONEPASS_INLINE int tokens() const { return offsets.tokens; }

  [[nodiscard]] ONEPASS_INLINE int start(int index) const {
    return offsets.cu_seqlens ? offsets[index] : index * tokens_each.value();
  }

  [[nodiscard]] ONEPASS_INLINE bool has_bad_offsets(int index) const {
    return offsets.cu_seqlens && offsets.is_bad(index);
  }

  ONEPASS_INLINE Request operator[](int index) const {
    const int64_t length = seq_lens.at(index);
    const bool is_bad = has_bad_offsets(index) || length < 0 || length > max_length;
    return {index, start(index), start(index + 1), is_bad ? -1 : static_cast<int>(length)};
  }

#ifdef __CUDACC__
  // For a bad request. Its length counts only if it has tokens and `is_padding` is false.
  __device__ void report(const Request& request, bool is_padding, const BadValueLog& log) const {
    if (has_bad_offsets(request.index)) {
      const int element = offsets.culprit(request.index);
      log.report(SelectRule::kOffset, element, offsets.cu_seqlens.at(element));
    } else if (request.has_tokens() && !is_padding) {
      log.report(SelectRule::kLength, request.index, seq_lens.at(request.index));
    }
  }
#endif

  [[nodiscard]] ONEPASS_INLINE Request of_token(int token) const {
    if (!offsets.cu_seqlens) return (*this)[tokens_each.divide(token).quotient];
    const int index = offsets.find_last([&](int each) { return offsets[each] <= token; });
    return index >= 0 && index < count() ? (*this)[index] : Request{0, token, token + 1, 0};
  }

  // The pools that are complete at a position, which may be negative.
  [[nodiscard]] ONEPASS_INLINE int pools_at(int position) const {
    return pool_size.divide(std::max(position + 1, 0)).quotient;
  }
};

// Checks the arguments that both operations have.
class IndexedBatch {
 public:
  // `tokens` has the axes [B, S] or [T], and then `inner_axes` more. With `has_rows`, the caller
  // says where each key goes, so a request has neither a page of its own nor a capacity.
  template <typename Args>
  IndexedBatch(const Args& args, Call& call, const Tensor& tokens, int inner_axes, Access access,
               bool has_rows = false)
      : keys_(call.required("cache", args.cache, access)),
        scales_(call.optional("cache_scales", args.cache_scales, access)),
        page_table_(call.optional("page_table", args.page_table)),
        seq_lens_(call.required("seq_lens", args.seq_lens)),
        cu_seqlens_(call.optional("cu_seqlens", args.cu_seqlens)) {
    check_requests(tokens, inner_axes, args.pool_size);
    check_cache(args.table_page_size, has_rows);
  }

  [[nodiscard]] const Requests& requests() const { return requests_; }
  [[nodiscard]] const IndexCache& cache() const { return cache_; }

  // The token axes, followed by `inner`.
  [[nodiscard]] std::vector<int64_t> shape_with(std::initializer_list<int64_t> inner) const;

  // A tensor of such a shape, by token.
  [[nodiscard]] Rows by_token(const Tensor& tensor) const;

  // Checks the offsets and lengths, and returns the requests that have tokens and are not padding,
  // as a slot of -1 makes them.
  [[nodiscard]] std::vector<Request> read_requests(const ValueChecker& checker,
                                                   std::span<const int64_t> slots = {}) const;

  // Checks the table's entries for each request's pools from first_pool(request) on.
  void check_pages(const ValueChecker& checker, std::span<const Request> requests,
                   const std::function<int(const Request&)>& first_pool) const;

 private:
  void check_requests(const Tensor& tokens, int inner_axes, int pool_size);
  void check_cache(int table_page_size, bool has_rows);

  Tensor keys_;
  Tensor scales_;
  Tensor page_table_;
  Tensor seq_lens_;
  Tensor cu_seqlens_;
  std::span<const int64_t> token_axes_;
  Requests requests_{};
  IndexCache cache_{};
};

// `page_size` is positive. An absent tensor gives an absent table.
PageTable check_page_table(const Tensor& table, int requests, int page_size);

}  // namespace onepass
