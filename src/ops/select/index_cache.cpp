#include "ops/select/index_cache.h"

#include "core/error.h"
#include "core/formats.h"
#include "onepass/select.h"

namespace onepass {
namespace {

constexpr int64_t kAny = Tensor::kAny;

}  // namespace

PageTable check_page_table(const Tensor& table, int requests, int page_size) {
  table.expect_index_dtype().expect_shape({requests, kAny});
  if (table && table.size(1) == 0) reject(table.name(), "at least 1 column", 0);
  return {.pages = table.integers(),
          .columns = table ? table.count(1) : 1,
          .page_size = Divisor(page_size)};
}

void IndexedBatch::check_requests(const Tensor& tokens, int inner_axes, int pool_size) {
  const int axes = cu_seqlens_ ? 1 : 2;
  std::vector<int64_t> shape(axes + inner_axes, kAny);
  shape.back() = kIndexChannels;
  tokens.expect_shape(shape).expect_rows_aligned_to(16);
  token_axes_ = tokens.shape().first(axes);
  const int64_t count = cu_seqlens_ ? tokens.size(0) : tokens.size(0) * tokens.size(1);
  if (count > kMaxCount) reject(tokens.name(), concat("at most ", kMaxCount, " tokens"), count);

  cu_seqlens_.expect_index_dtype().expect_shape({kAny});
  if (cu_seqlens_ && cu_seqlens_.empty()) reject("cu_seqlens", "at least 1 element", 0);
  const int requests = cu_seqlens_ ? cu_seqlens_.count(0) - 1 : tokens.count(0);
  seq_lens_.expect_index_dtype().expect_shape({requests});
  if (pool_size < 0 || pool_size > ONEPASS_MAX_POOL_SIZE)
    reject("pool_size", concat("1 to ", int{ONEPASS_MAX_POOL_SIZE}), pool_size);

  requests_ = {.offsets = {cu_seqlens_.integers(), static_cast<int>(count), requests},
               .tokens_each = Divisor(cu_seqlens_ ? 1 : std::max(tokens.count(1), 1)),
               .seq_lens = seq_lens_.integers(),
               .pool_size = Divisor(std::max(pool_size, 1))};
}

void IndexedBatch::check_cache(int table_page_size, bool has_rows) {
  if (has_rows && page_table_) reject("page_table", "none, since rows is given", "a tensor");
  keys_.expect_dtype({ONEPASS_FLOAT16, ONEPASS_BFLOAT16, ONEPASS_FLOAT8_E4M3})
      .expect_shape({page_table_ || has_rows ? kAny : requests_.count(), kAny, kIndexChannels})
      .expect_rows_aligned_to(16);
  const bool is_fp8 = keys_.dtype() == ONEPASS_FLOAT8_E4M3;
  if (is_fp8 && !scales_) reject("cache_scales", "a tensor, since cache is float8_e4m3fn", "none");
  if (!is_fp8 && scales_) reject("cache_scales", "none for a 16-bit cache", "a tensor");
  scales_.expect_dtype({ONEPASS_FLOAT32}).expect_shape(keys_.shape().first(2));

  if (table_page_size < 0 || (table_page_size > 0 && !page_table_))
    reject("table_page_size", page_table_ ? "at least 1" : "0 without page_table", table_page_size);
  const int own_page_size = std::max(keys_.count(1), 1);
  const int page_size = table_page_size > 0 ? table_page_size : own_page_size;
  const int64_t rows = keys_.size(0) * keys_.size(1);
  if ((has_rows || page_size != own_page_size) && rows > INT32_MAX)
    reject("cache", "fewer than 2^31 rows", rows, ONEPASS_UNSUPPORTED);

  const PageTable table = check_page_table(page_table_, requests_.count(), page_size);
  const int64_t capacity = keys_.empty() || has_rows ? 0 : int64_t{table.columns} * page_size;
  if (capacity > ONEPASS_MAX_CANDIDATES) {
    reject(page_table_ ? "page_table" : "cache",
           concat("room for at most ", int{ONEPASS_MAX_CANDIDATES}, " keys a request"), capacity,
           ONEPASS_UNSUPPORTED);
  }
  cache_ = {.keys = keys_.byte_strided(),
            .scales = scales_.strided(),
            .table = table,
            .page_size = Divisor(own_page_size),
            .pages = static_cast<int>(keys_.size(0) * own_page_size / page_size),
            .capacity = static_cast<int>(capacity),
            .dtype = keys_.dtype()};
  const int most_keys = has_rows ? ONEPASS_MAX_CANDIDATES : cache_.capacity;
  requests_.max_length = (most_keys + 1) * requests_.pool_size.value() - 1;
}

std::vector<int64_t> IndexedBatch::shape_with(std::initializer_list<int64_t> inner) const {
  std::vector<int64_t> shape(token_axes_.begin(), token_axes_.end());
  for (const int64_t size : inner) shape.push_back(size);
  return shape;
}

Rows IndexedBatch::by_token(const Tensor& tensor) const {
  return tensor.collapse_first(static_cast<int>(token_axes_.size()));
}

std::vector<Request> IndexedBatch::read_requests(const ValueChecker& checker,
                                                 std::span<const int64_t> slots) const {
  if (requests_.tokens() == 0 || requests_.count() == 0) return {};
  const std::vector<int64_t> offsets = checker.read_offsets(cu_seqlens_, requests_.tokens());
  const std::vector<int64_t> lengths = checker.read(seq_lens_);
  const auto start = [&](int index) {
    return cu_seqlens_ ? static_cast<int>(offsets[index]) : requests_.start(index);
  };
  std::vector<Request> requests;
  for (int index = 0; index < requests_.count(); ++index) {
    if (start(index) == start(index + 1) || (!slots.empty() && slots[index] == -1)) continue;
    const int64_t length = lengths[index];
    if (length < 0 || length > requests_.max_length)
      reject(concat("seq_lens[", index, "]"), concat("0 to ", requests_.max_length), length);
    if (length > 0)
      requests.push_back({index, start(index), start(index + 1), static_cast<int>(length)});
  }
  return requests;
}

void IndexedBatch::check_pages(const ValueChecker& checker, std::span<const Request> requests,
                               const std::function<int(const Request&)>& first_pool) const {
  if (!page_table_) return;
  const std::vector<int64_t> pages = checker.read(page_table_);
  const int page_size = cache_.table.page_size.value();
  for (const Request& request : requests) {
    const int first = first_pool(request);
    const int end = requests_.pools_at(request.length - 1);
    if (first == end) continue;
    for (int column = first / page_size; column < ceil_div(end, page_size); ++column) {
      const int64_t page = pages[request.index * cache_.table.columns + column];
      if (page >= 0 && page < cache_.pages) continue;
      reject(concat("page_table[", request.index, ", ", column, "]"),
             concat("0 to ", cache_.pages - 1), page);
    }
  }
}

}  // namespace onepass
