/* Choosing the keys that sparse attention reads.
 *
 * A selection is exact, and has one answer: -0 equals 0, and of equal scores the one with the lower
 * index wins. It is listed by ascending index, and then padded with -1.
 *
 * Where a float result would be NaN, a list holds -2, which onepass_sparse_attention turns back
 * into NaN. So it is throughout if there are more than k candidates and one of
 * their scores is NaN, and on CUDA wherever it depends on a bad value.
 */
#ifndef ONEPASS_SELECT_H_
#define ONEPASS_SELECT_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ONEPASS_MAX_CANDIDATES = 1 << 22 };

/* The columns of the k highest scores in each row's range, or all its columns if it has fewer. What
 * lies outside the range is never read. */
typedef struct onepass_top_k_args {
  size_t struct_size;

  /* [R, N], float32, float16 or bfloat16, with a contiguous last axis. N is at most
   * ONEPASS_MAX_CANDIDATES. */
  onepass_tensor scores;

  /* Optional index tensors [R], from 0 to N: the range's first column, and the one past its last.
   * Without them it starts at 0 and ends at N. One that ends before it starts is empty. */
  onepass_tensor starts;
  onepass_tensor ends;

  onepass_tensor indices; /* int32 [R, k], with a contiguous last axis. */
} onepass_top_k_args;

ONEPASS_API onepass_status onepass_top_k_query(const onepass_top_k_args* args,
                                               onepass_needs* needs);
ONEPASS_API onepass_status onepass_top_k(const onepass_top_k_args* args,
                                         const onepass_context* context);

/* The lightning indexer. Its cache has a key of 128 channels for each *pool*, a run of `pool_size`
 * tokens: pool j of a request is its tokens from j * pool_size on.
 *
 * Request b has seq_lens[b] tokens, the last n of which are new, so new token i has the position
 * p = seq_lens[b] - n + i. It selects among the (p + 1) / pool_size pools that are complete by
 * then:
 *
 *   score of pool j = sum over heads h of weights[h] * max(q[h] . key[j], 0)
 *
 * The sums are float32, so scores that nearly tie can fall either way, but a token's selection does
 * not depend on the rest of the batch. A positive factor on all weights moves only such ties.
 *
 * A token with p < 0 is padding, and selects nothing. So is one outside all requests. For a
 * request with tokens, a length is bad if it is negative or has more pools than the cache holds. */
typedef struct onepass_select_keys_args {
  size_t struct_size;

  /* With `cu_seqlens`, the axes [B, S] of every tensor are one axis [T]. They must reduce to at
   * most two strides.
   *
   * [B, S, H, 128], with 1 to 128 heads, in the cache's type. Rows are contiguous and start at
   * multiples of 16 bytes. For an e4m3 q, multiply its scales into `weights`. For an e4m3 cache, q
   * may also be float16 or bfloat16, and each head is then quantised as `fp8` describes. */
  onepass_tensor q;

  onepass_tensor weights; /* [B, S, H], float32, float16 or bfloat16; contiguous last axis. */

  /* [B, capacity, 128], or [pages, page size, 128] with a page table: float16, bfloat16 or e4m3,
   * with rows like q's. A request has room for at most ONEPASS_MAX_CANDIDATES keys. */
  onepass_tensor cache;

  /* For an e4m3 cache: float32, shaped like its first two axes, with any strides. As in DeepGEMM,
   * a key's scale multiplies the score of its codes. */
  onepass_tensor cache_scales;

  /* Optional index tensor [B, pages per request]. Key j is row j % page size of the page in column
   * j / page size. Only the entries of keys that are read must be pages, and a token with at most k
   * pools reads none. */
  onepass_tensor page_table;

  onepass_tensor seq_lens; /* Index tensor [B]. */

  /* Optional index tensor [B + 1]: where each request starts in q, from 0 to T and never
   * decreasing. */
  onepass_tensor cu_seqlens;

  /* These two optional index tensors turn each index i into a row of the attention's cache, in this
   * order. They are bad if a selected index falls outside the table, or gets no row from 0 to
   * INT32_MAX.
   *
   *   [B]           i + row_offsets[b]
   *   [B, columns]  row_table[b, i / row_page_size] * row_page_size + i % row_page_size */
  onepass_tensor row_offsets;
  onepass_tensor row_table;

  /* int32 [B, S, W], with a contiguous last axis. W is k, or what `listing` makes of it. */
  onepass_tensor indices;

  onepass_tensor counts; /* Optional int32 [B, S]: the length of each list before its padding. */

  int32_t k;             /* The most pools that a token selects. */
  int32_t pool_size;     /* Up to ONEPASS_MAX_POOL_SIZE; 0 stands for 1. */
  int32_t listing;       /* An onepass_listing. */
  int32_t row_page_size; /* With `row_table`. */
  onepass_fp8_options fp8;

  /* The keys that an entry of `page_table` stands for, if not a page of the cache. Page p is then
   * the cache's rows from p * table_page_size on, counted through all its own pages. So the
   * attention's table serves here too, with its page size / pool_size. The cache must then have
   * fewer than 2^31 rows. */
  int32_t table_page_size;

  /* Before a head is quantised, replace it with R(its product with Sylvester's Hadamard matrix,
   * over sqrt(128)). The keys must have been rotated too. It needs a 16-bit q and an e4m3 cache. */
  bool hadamard;
} onepass_select_keys_args;

enum { ONEPASS_MAX_POOL_SIZE = 128 };

/* What onepass_select_keys lists. With a pool size of 1 they are all the same. */
typedef enum onepass_listing {
  /* The selected pools, as for DeepSeek V4's compressed entries. W = k. */
  ONEPASS_LIST_POOLS = 0,
  /* Their tokens. W = k * pool_size. */
  ONEPASS_LIST_TOKENS = 1,
  /* Those, then the tokens up to p that are in no complete pool, as in GLM-5.3 Flash.
   * W = k * pool_size + pool_size - 1. */
  ONEPASS_LIST_TOKENS_AND_TAIL = 2
} onepass_listing;

ONEPASS_API onepass_status onepass_select_keys_query(const onepass_select_keys_args* args,
                                                     onepass_needs* needs);
ONEPASS_API onepass_status onepass_select_keys(const onepass_select_keys_args* args,
                                               const onepass_context* context);

/* Brings the cache of onepass_select_keys up to date: stores the key of each pool that a new token
 * completes. Over the tokens t of a pool, and for each channel:
 *
 *   x_t = R(layer_norm(keys[t]) * norm_weight + norm_bias); or just keys[t]
 *   key = R(sum of x_t * softmax over t of (gates[t] + position_bias[t]))
 *
 * For an e4m3 cache the key is then quantised, after the rotation that `hadamard` asks for.
 *
 * Positions and padding are as in onepass_select_keys. Padding stores nothing, and only the pages
 * of the keys that are stored are looked up. A key's bits do not depend on how its tokens were
 * divided over calls. Requests may share only pages that none of them writes. */
typedef struct onepass_select_append_args {
  size_t struct_size;

  /* [B, S, 128], or [T, 128] with `cu_seqlens`; float16 or bfloat16. Rows are contiguous and start
   * at multiples of 16 bytes, and [B, S] reduces to at most two strides. */
  onepass_tensor keys;

  onepass_tensor gates; /* Optional, like keys. Without it or `position_bias`, a key is the mean. */

  /* Optional, contiguous, in the keys' type or float32. The bias needs the weight. */
  onepass_tensor position_bias; /* [pool_size, 128] */
  onepass_tensor norm_weight;   /* [128] */
  onepass_tensor norm_bias;     /* [128] */

  /* As in onepass_select_keys_args. A 16-bit cache has the keys' type. Updated in place. */
  onepass_tensor cache;
  onepass_tensor cache_scales;
  onepass_tensor page_table;
  onepass_tensor seq_lens;
  onepass_tensor cu_seqlens;

  /* If pool_size > 1: [slots, L, 2, 128] in the keys' type, with rows like theirs. Updated in
   * place. Place p % L holds x_p and the gate of the token at position p, for pools that a later
   * call completes. It needs no clearing. L is at least pool_size - 1, plus the most tokens by
   * which a request's length may fall behind the longest that it has been, as after rejected
   * drafts. */
  onepass_tensor recent;

  /* Optional index tensor [B]: each request's slot in `recent`, in place of b. A request with -1 is
   * padding. No two others may have the same. */
  onepass_tensor slots;

  int32_t pool_size; /* As in onepass_select_keys_args. */
  float norm_eps;
  onepass_fp8_options fp8;

  /* Optional [slots, L, 128], for the gates. `recent` is then alike, and holds the keys alone. */
  onepass_tensor recent_gates;

  /* Optional index tensor [B, S] or [T], in place of `page_table`: each token's row in the
   * attention's cache. A key goes to row rows[its pool's last token] / pool_size of this cache,
   * counted through all pages, unless that entry is -1. It is bad if the remainder is not
   * pool_size - 1, or if the cache has no such row. The cache must have fewer than 2^31 rows. */
  onepass_tensor rows;

  onepass_padding_slot padding_slot; /* It needs `slots`. */
  int32_t table_page_size;           /* As in onepass_select_keys_args. */
  bool hadamard;                     /* Likewise. */
} onepass_select_append_args;

ONEPASS_API onepass_status onepass_select_append_query(const onepass_select_append_args* args,
                                                       onepass_needs* needs);
ONEPASS_API onepass_status onepass_select_append(const onepass_select_append_args* args,
                                                 const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_SELECT_H_ */
