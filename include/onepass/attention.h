/* Softmax attention. For query head h, which reads KV head h / (H / Hkv), and each visible key j:
 *
 *   x_j = scale * q . k_j;  then softcap * tanh(x_j / softcap);  then plus the mask or bias
 *   out = R(sum of exp(x_j) v_j / (exp(sinks[h]) + sum of exp(x_j)))
 *
 * A query that sees no key gives zeros. A key that no query of its request sees has no effect, even
 * if it holds NaN. On CUDA, the weights exp(x_j) are rounded to 16 bits before they multiply the
 * values, and in onepass_gqa a value that is not finite can reach all tokens of a request if one of
 * them sees it, or only a bias hides it. `scale` has no default.
 *
 * Unless an operation says otherwise, queries, keys, values and outputs share one type, float16 or
 * bfloat16. Their last axis is contiguous and their rows start at multiples of 16 bytes; other
 * strides are free.
 */
#ifndef ONEPASS_ATTENTION_H_
#define ONEPASS_ATTENTION_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Grouped-query attention over a cache: normalises and rotates the new queries and keys, appends
 * the keys and values, and attends. The head size D is a multiple of 8 up to 256, or 512. For a
 * packed projection, pass three views of it as q, k and v.
 *
 * Request b fills the cache's slots up to L = seq_lens[b] + length_offset, its n new tokens
 * included, so token i sits in slot p = L - n + i. It sees the slots j with
 *
 *   max(first_slots[b], p + 1 - window) <= j < min(L, p + 1 + lookahead)
 *
 * n is min(L, S), unless `q_lens` or `cu_seqlens` gives it. Tokens from n on are padding: they
 * append nothing and give zeros. So is a whole request with L = 0. A token whose slot is before the
 * request's first appends nothing.
 *
 * These are bad values (see core.h), unless the request has no tokens:
 *   - an L that is negative, or exceeds the capacity, the bias's columns or (without `positions`)
 *     the rotary table
 *   - 0 < L < n, if tokens in slots below 0 would be appended, or rotated by those slots to see
 *     later keys. Otherwise there may be more queries than keys.
 *   - two requests that append to one page, or to a cache that both lie in, and see a slot of it
 *     in common; or two tokens with one place. On CUDA this is reported, but gives no NaN. Requests
 *     with L = 1 are exempt, so that padding may lie in one spare page.
 *
 * A request must not see a page that only another appends to, unless S, or a packed batch's T and
 * max_tokens, exceed 16; no backend detects that. How a request's keys are split over the GPU, and
 * so its last bits, can depend on the lengths of the others. */
typedef struct onepass_gqa_args {
  size_t struct_size;

  /* With `cu_seqlens`, the axes [B, S] of every tensor are one axis [T]. */
  onepass_tensor q; /* [B, S, H, D] */
  onepass_tensor k; /* Optional pair [B, S, Hkv, D]. Without it, the cache is only read. */
  onepass_tensor v;

  /* [B, Hkv, capacity, D], or [pages, Hkv, page size, D] with a page table. With `first_slots`, B
   * may be 1 for a cache that all requests lie in. Updated in place; keys are stored normalised and
   * rotated. Both are in q's type, e4m3 or int8, and their rows too start at multiples of 16
   * bytes. */
  onepass_tensor k_cache;
  onepass_tensor v_cache;

  onepass_tensor seq_lens; /* Index tensor [B]. If it and k are absent, L is the capacity. */
  onepass_tensor q_lens;   /* Optional index tensor [B]: n, up to the request's tokens. */

  /* Optional index tensor [B], to hide left padding. It has the range of L, and is at most L in a
   * cache that all requests lie in. */
  onepass_tensor first_slots;

  /* Optional index tensor [B + 1]: where each request starts in q, from 0 to T and never
   * decreasing. Tokens outside all requests are padding. */
  onepass_tensor cu_seqlens;

  /* Optional index tensor [B, pages per request]. Slot j is row j % page size of the page in column
   * j / page size. Entries for slots that no token sees may be anything. */
  onepass_tensor page_table;

  /* Optional pair [B, Hkv, up to capacity, D] in the cache's type, without a page table. The cache
   * is first set to these, followed by zeros. They may also be the very same views as the cache.
   * They must hold every slot before L that the call does not append to. */
  onepass_tensor past_k;
  onepass_tensor past_v;

  /* Optional float32, for an 8-bit cache: one value, [Hkv, 1] or [Hkv, D]; 1 if absent. x is stored
   * as x / scale, rounded to nearest even and saturated, or as 0 if the scale is. In e4m3, an x
   * that is not finite becomes NaN; int8 has none, and takes NaN as 0. Attention reads
   * code * scale, for the new tokens too. CUDA moves a k_scale that varies by channel onto the
   * queries, and rounds those again. */
  onepass_tensor k_scale;
  onepass_tensor v_scale;

  /* Optional [D], contiguous and aligned to 16 bytes, in q's type or float32. Before it is rotated,
   * each head x becomes R((x / sqrt(mean(x^2) + norm_eps)) * weight). */
  onepass_tensor q_norm_weight;
  onepass_tensor k_norm_weight;

  /* Optional pair [rows, W / 2], in q's type or float32, with W a multiple of 16 up to D. Channel
   * pair c, (a, b), becomes R(a cos - b sin), R(b cos + a sin); channels from W on pass through.
   * Rows are contiguous and start at multiples of 16 bytes. */
  onepass_tensor cos;
  onepass_tensor sin;

  /* Optional index tensor [B, S], with the tables: each token's table row in place of p. That of a
   * token that sees no key may be anything. */
  onepass_tensor positions;

  /* Optional [B, H, S, columns] or [H, T, columns], in q's type or float32, with a contiguous last
   * axis. Column j is added to the score of slot j. Any of the other axes may have size 1. */
  onepass_tensor bias;

  onepass_tensor sinks; /* Optional [H], in q's type or float32. */
  onepass_tensor out;   /* [B, S, H, D] */

  /* Optional float32 [B, S, H], with any strides: the natural logarithm of the sum of exp(score).
   * It leaves out the sink, and is -inf for a token that sees no key. */
  onepass_tensor log_sum_exp;

  float scale;   /* It has no default: 0 gives every key the same score. */
  float softcap; /* 0 stands for none. On CUDA, tanh may be off by 1e-5. */
  float norm_eps;

  /* Optional, with `cu_seqlens`: the most of q's tokens that a request may have. It lets a packed
   * batch of decodes take the kernel that is quickest for them. */
  int32_t max_tokens;

  int32_t window;        /* 0 stands for all. */
  int32_t lookahead;     /* 0 for causal attention; INT32_MAX for all keys. */
  int32_t length_offset; /* 1 for ONNX Runtime's seqlens_k; S for lengths before S new tokens. */
  bool interleaved;      /* Pair c is channels (2c, 2c + 1) instead of (c, c + W / 2). */
  bool smooth_softmax;   /* Without `sinks`, every head has a sink of 0. */
} onepass_gqa_args;

ONEPASS_API onepass_status onepass_gqa_query(const onepass_gqa_args* args, onepass_needs* needs);
ONEPASS_API onepass_status onepass_gqa(const onepass_gqa_args* args,
                                       const onepass_context* context);

/* How a cache stores a row. The FP8 formats are for sparse_attention. They are named for their
 * bytes a row, hold one KV head, and go with bfloat16 queries. A value is its e4m3 code times its
 * group's scale, if the format has scales. */
typedef enum onepass_row_format {
  /* Dk elements of the queries' type. */
  ONEPASS_ROWS_PLAIN = 0,
  /* DeepSeek V3.2 and GLM-5, Dk = 576: 512 codes, four float32 scales, then 64 bfloat16 values. */
  ONEPASS_ROWS_FP8_656 = 1,
  /* DeepSeek V4, Dk = 512. A page of P rows is P runs of 448 codes and 64 bfloat16 values, and then
   * P runs of seven e8m0 scales and a spare byte. */
  ONEPASS_ROWS_FP8_584 = 2,
  /* GLM-5.3 Flash, Dk = 512: 512 codes, then four float32 scales. */
  ONEPASS_ROWS_FP8_528 = 3,
  /* For masked_attention: ggml's blocks, each a float16 scale and 32 int8 codes. A value is their
   * product, rounded to float16. */
  ONEPASS_ROWS_Q8_0 = 4,
  /* GLM-5.3 Flash in SGLang, Dk = 512: 512 codes without a scale. */
  ONEPASS_ROWS_FP8_512 = 5,
} onepass_row_format;

/* Attention under an additive mask, reading only the keys and values that the mask shows. Only -inf
 * hides a key; NaN or +inf makes its query's result NaN. Dk / Dv is 64, 96, 128, 256 or 512 for
 * both, 128 / 96 or 576 / 512. The order of a query's sums, and so its last bits, can depend on its
 * neighbours.
 *
 * `q` and `out` have the type of the cache's values, or are both float32. Then `q` is first rounded
 * to that type, and `out` is not. A value beyond that type's range becomes NaN. */
typedef struct onepass_masked_attention_args {
  size_t struct_size;
  onepass_tensor q; /* [B, Sq, H, Dk] */
  onepass_tensor k; /* [B, Skv, Hkv, Dk] */
  onepass_tensor v; /* [B, Skv, Hkv, Dv]. If it is the start of each row of k, it is read once. */

  /* [B or 1, Sq, Skv], float16, bfloat16 or float32, with a contiguous last axis. */
  onepass_tensor mask;

  onepass_tensor sinks; /* Optional [H], in q's type or float32. */
  onepass_tensor out;   /* [B, Sq, H, Dv] */
  float scale;          /* It has no default: 0 gives every key the same score. */
  float softcap;        /* 0 stands for none. */

  /* ONEPASS_ROWS_PLAIN or ONEPASS_ROWS_Q8_0. With the latter, `k` and `v` are uint8, with 34 bytes
   * for each 32 channels and rows that start at even addresses, and `q` is float16 or float32. Each
   * query then gathers for itself, which suits sparse masks only. */
  int32_t row_format;
} onepass_masked_attention_args;

ONEPASS_API onepass_status onepass_masked_attention_query(const onepass_masked_attention_args* args,
                                                          onepass_needs* needs);
ONEPASS_API onepass_status onepass_masked_attention(const onepass_masked_attention_args* args,
                                                    const onepass_context* context);

/* Lists, for each run of `group` mask rows, the columns that any of them shows, by an entry other
 * than -inf. A list is ascending and padded with -1. If it overflows, it keeps its lowest
 * columns and its count exceeds the capacity. */
typedef struct onepass_mask_to_indices_args {
  size_t struct_size;
  onepass_tensor mask;    /* [Sq, Skv], float16, bfloat16 or float32; contiguous last axis. */
  onepass_tensor indices; /* int32 [ceil(Sq / group), capacity]; contiguous last axis. */
  onepass_tensor counts;  /* int32 [ceil(Sq / group)] */
  int32_t group;          /* At least 1. */
} onepass_mask_to_indices_args;

ONEPASS_API onepass_status onepass_mask_to_indices_query(const onepass_mask_to_indices_args* args,
                                                         onepass_needs* needs);
ONEPASS_API onepass_status onepass_mask_to_indices(const onepass_mask_to_indices_args* args,
                                                   const onepass_context* context);

/* A cache, and the rows of it that each query attends to. Argument structs hold this one by value,
 * so it cannot grow. Errors put extra_ before the names of the fields of `extra_keys`. */
typedef struct onepass_key_list {
  /* [pages, P, Hkv, Dk], or uint8 or e4m3 [pages, P, 1, bytes] in an FP8 format. Row r is row r % P
   * of page r / P, and there are fewer than 2^31. Rows and pages start at multiples of 16 bytes,
   * with any strides, except that a page of ONEPASS_ROWS_FP8_584 is contiguous. The other formats
   * may also come without pages, as [rows, Hkv, Dk or bytes], but with Hkv = 1 if Dk >= 512. */
  onepass_tensor k;

  /* int32 [T, K], with a contiguous last axis, in any order. An entry is a row of the cache, which
   * counts each time that it is listed, or -1, which is skipped. */
  onepass_tensor indices;

  /* Optional [pages, P, Hkv, Dv] with k's strides, for plain rows. Without it, a value is the first
   * Dv elements of its key. */
  onepass_tensor v;

  /* Optional index tensor [T], from 0 to K. Entries from there on may hold anything. */
  onepass_tensor lengths;
} onepass_key_list;

/* Attention of each query over the cache rows that it lists, for prefill, decode and speculative
 * steps alike. Head h reads KV head h / (H / Hkv). Dk / Dv is 512 / 512, 576 / 512 or 256 / 256.
 *
 * A query with no rows gets zeros. Rows that a query does not list never enter its sums, but the
 * order of those, and so its last bits, can depend on its neighbours.
 *
 * A query that lists -2, which is a selection's NaN, gets NaN, in both statistics too. On CUDA, so
 * does one with a bad index or length. */
typedef struct onepass_sparse_attention_args {
  size_t struct_size;
  onepass_tensor q; /* [T, H, Dk], with rows that start at multiples of 16 bytes. */
  onepass_key_list keys;

  /* Optional: more rows under the same softmax. Their cache has the first one's format, heads and
   * sizes, and `v` if that has; its pages and list may differ in size. */
  onepass_key_list extra_keys;

  onepass_tensor sinks; /* Optional [H], in q's type or float32. */
  onepass_tensor out;   /* [T, H, Dv], aligned as q. */

  /* Optional float32 [T, H], with any strides: the natural logarithm of the sum of exp(score), and
   * the highest score. Neither counts the sink, and both are -inf for a query with no rows. */
  onepass_tensor log_sum_exp;
  onepass_tensor max_scores;

  float scale;        /* It has no default: 0 gives every key the same score. */
  int32_t row_format; /* An onepass_row_format. */

  /* Every index that is not a row of its cache is padding, as in FlashMLA, and not only -1. */
  bool skip_outside;
} onepass_sparse_attention_args;

ONEPASS_API onepass_status onepass_sparse_attention_query(const onepass_sparse_attention_args* args,
                                                          onepass_needs* needs);
ONEPASS_API onepass_status onepass_sparse_attention(const onepass_sparse_attention_args* args,
                                                    const onepass_context* context);

/* Stores new rows in a cache for onepass_sparse_attention. Plain rows are copied. FP8 rows are
 * quantised as onepass_fp8_options describes, with its default floor and the format's groups, so a
 * group of zeros gets a positive scale and one with NaN or an infinity becomes NaN throughout. The
 * bfloat16 channels are copied, and the spare byte of ONEPASS_ROWS_FP8_584 is zero. In
 * ONEPASS_ROWS_FP8_512 each value is only rounded, and becomes NaN if it is out of range. */
typedef struct onepass_sparse_append_args {
  size_t struct_size;

  /* [T, Hkv, D], or [T, D] for one head. Rows are contiguous and may start anywhere. For a plain
   * cache, D is a multiple of 8 up to 8192. */
  onepass_tensor rows;

  onepass_tensor cache; /* Like onepass_key_list's k. Updated in place. */

  /* Index tensor [T]: the cache row for each token. A token with -1 is skipped. If several name
   * one row, as padding may, the last of them is stored. */
  onepass_tensor slots;

  int32_t row_format; /* An onepass_row_format. */

  /* Round the scales up to powers of two, as ONEPASS_ROWS_FP8_584 always does. The format must have
   * scales. */
  bool ue8m0;

  /* Optional [C], in the rows' type or float32, with C a multiple of 8 up to D, and D up to 768. It
   * is contiguous, and starts at a multiple of 16 bytes. The first C channels of each row become
   * R(N(those channels, norm_weight)) before they are stored, with N as in norm.h. */
  onepass_tensor norm_weight;
  float norm_eps;

  onepass_padding_slot padding_slot; /* A row of the cache that stands for -1. */
} onepass_sparse_append_args;

ONEPASS_API onepass_status onepass_sparse_append_query(const onepass_sparse_append_args* args,
                                                       onepass_needs* needs);
ONEPASS_API onepass_status onepass_sparse_append(const onepass_sparse_append_args* args,
                                                 const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_ATTENTION_H_ */
