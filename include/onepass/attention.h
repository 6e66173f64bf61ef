/* Softmax attention. For query head h, which reads KV head h / (H / Hkv), and each visible key j:
 *
 *   x_j = scale * q . k_j;  then softcap * tanh(x_j / softcap);  then plus the mask's entry
 *   out = R(sum of exp(x_j) v_j / (exp(sinks[h]) + sum of exp(x_j)))
 *
 * A query that sees no key gives zeros. A key that no query of its request sees has no effect, even
 * if it holds NaN. On CUDA, the weights exp(x_j) are rounded to the activation type before they
 * multiply the values, and in onepass_gqa a value that is not finite can reach the other new tokens
 * of its request. `scale` has no default.
 *
 * Queries, keys, values and outputs share one type, float16 or bfloat16. Their last axis is
 * contiguous and their rows start at multiples of 16 bytes; other strides are free.
 */
#ifndef ONEPASS_ATTENTION_H_
#define ONEPASS_ATTENTION_H_

#include "onepass/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Grouped-query attention over a cache: rotates the S new queries and keys, appends the keys and
 * values, and attends. The head size D is 64, 96, 128 or 256. For a packed projection, pass three
 * views of it as q, k and v. Up to 16 new tokens take one launch, and more take two.
 *
 * Request b holds L = seq_lens[b] + length_offset tokens, the new ones included, so new token i
 * sits in slot p = max(L - S, 0) + i. If L < S, tokens from L on are right padding: they append
 * nothing and give zeros. The whole request is padding if L is negative, exceeds the capacity, or
 * (without `positions`) exceeds the rotary table. */
typedef struct onepass_gqa_args {
  size_t struct_size;
  onepass_tensor q;        /* [B, S, H, D] */
  onepass_tensor k;        /* [B, S, Hkv, D] */
  onepass_tensor v;        /* [B, S, Hkv, D] */
  onepass_tensor k_cache;  /* [B, Hkv, capacity, D]. Updated in place; holds rotated keys. */
  onepass_tensor v_cache;  /* [B, Hkv, capacity, D]. Updated in place. */
  onepass_tensor seq_lens; /* Index tensor [B]. */

  /* Optional pair [rows, R / 2], in q's type or float32, with R a multiple of 16 up to D. Channel
   * pair c, (a, b), becomes R(a cos - b sin), R(b cos + a sin); channels from R on pass through.
   * Rows are contiguous and start at multiples of 16 bytes. */
  onepass_tensor cos;
  onepass_tensor sin;

  /* Optional index tensor [B, S], with the tables: each token's table row in place of p, clamped to
   * the table. */
  onepass_tensor positions;

  onepass_tensor sinks; /* Optional [H], in q's type or float32. */
  onepass_tensor out;   /* [B, S, H, D] */
  float scale;
  float softcap;         /* 0 stands for none. */
  int32_t window;        /* A token sees this many keys, itself included. 0 stands for all. */
  int32_t length_offset; /* 1 for ONNX Runtime's seqlens_k; S for lengths before the append. */
  bool interleaved;      /* Pair c is channels (2c, 2c + 1) instead of (c, c + R / 2). */
} onepass_gqa_args;

ONEPASS_API onepass_status onepass_gqa_query(const onepass_gqa_args* args, onepass_needs* needs);
ONEPASS_API onepass_status onepass_gqa(const onepass_gqa_args* args,
                                       const onepass_context* context);

/* Attention under an additive mask, reading only the keys and values that the mask shows. A key is
 * visible where the mask is finite. Dk / Dv is 64, 96, 128, 256 or 512 for both, or 576 / 512.
 * The order of a query's sums, and so its last bits, can depend on its neighbours. */
typedef struct onepass_masked_attention_args {
  size_t struct_size;
  onepass_tensor q; /* [B, Sq, H, Dk] */
  onepass_tensor k; /* [B, Skv, Hkv, Dk] */
  onepass_tensor v; /* [B, Skv, Hkv, Dv]. If it is the start of each row of k, it is read once. */

  /* [B or 1, Sq, Skv], float16, bfloat16 or float32, with a contiguous last axis. */
  onepass_tensor mask;

  onepass_tensor sinks; /* Optional [H], in q's type or float32. */
  onepass_tensor out;   /* [B, Sq, H, Dv] */
  float scale;
  float softcap; /* 0 stands for none. */
} onepass_masked_attention_args;

ONEPASS_API onepass_status onepass_masked_attention_query(const onepass_masked_attention_args* args,
                                                          onepass_needs* needs);
ONEPASS_API onepass_status onepass_masked_attention(const onepass_masked_attention_args* args,
                                                    const onepass_context* context);

/* Lists, for each run of `group` mask rows, the columns that are finite in any of them. A list is
 * ascending and padded with -1. If it overflows, it keeps its lowest columns and its count exceeds
 * the capacity. */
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

/* How a sparse cache stores a row. The FP8 formats are named for their bytes a row, hold one KV
 * head, and go with bfloat16 queries. A value is its e4m3 code times its group's scale, which is
 * positive. */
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
} onepass_row_format;

/* A cache, and the rows of it that each query attends to. Argument structs hold this one by value,
 * so it cannot grow. Errors put extra_ before the names of the fields of `extra_keys`. */
typedef struct onepass_key_list {
  /* [pages, P, Hkv, Dk], or uint8 or e4m3 [pages, P, 1, bytes] in an FP8 format. Row r is row r % P
   * of page r / P, and there are fewer than 2^31. Rows and pages start at multiples of 16 bytes,
   * with any strides, except that a page of ONEPASS_ROWS_FP8_584 is contiguous. The other formats
   * may also come without pages, as [rows, Hkv, Dk or bytes], but with Hkv = 1 if Dk >= 512. */
  onepass_tensor k;

  /* int32 [T, K], with a contiguous last axis, in any order. An entry that is not a row of the
   * cache, such as -1, is skipped; one that is repeated counts each time. */
  onepass_tensor indices;

  /* Optional [pages, P, Hkv, Dv] with k's strides, for plain rows. Without it, a value is the first
   * Dv elements of its key. */
  onepass_tensor v;

  /* Optional index tensor [T], clamped to [0, K]. Entries from there on are never followed. */
  onepass_tensor lengths;
} onepass_key_list;

/* Attention of each query over the cache rows that it lists, for prefill, decode and speculative
 * steps alike. Head h reads KV head h / (H / Hkv). Dk / Dv is 512 / 512, 576 / 512 or 256 / 256.
 *
 * A query with no rows gets zeros. Rows that a query does not list never enter its sums, but the
 * order of those, and so its last bits, can depend on its neighbours. */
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

  float scale;
  int32_t row_format; /* An onepass_row_format. */
} onepass_sparse_attention_args;

ONEPASS_API onepass_status onepass_sparse_attention_query(const onepass_sparse_attention_args* args,
                                                          onepass_needs* needs);
ONEPASS_API onepass_status onepass_sparse_attention(const onepass_sparse_attention_args* args,
                                                    const onepass_context* context);

/* Stores new rows in a cache for onepass_sparse_attention. Plain rows are copied. FP8 rows are
 * quantised as onepass_fp8_options describes, with its default floor and the format's groups, so a
 * group of zeros gets a positive scale and one with NaN or an infinity becomes NaN throughout. The
 * bfloat16 channels are copied, and the spare byte of ONEPASS_ROWS_FP8_584 is zero. */
typedef struct onepass_sparse_append_args {
  size_t struct_size;

  /* [T, Hkv, D], or [T, D] for one head. Rows are contiguous and may start anywhere. For a plain
   * cache, D is a multiple of 8 up to 8192. */
  onepass_tensor rows;

  onepass_tensor cache; /* Like onepass_key_list's k. Updated in place. */

  /* Index tensor [T]: the cache row for each token. One that is not a row of the cache, such as -1,
   * is skipped. If two tokens name one row, its contents are unspecified. */
  onepass_tensor slots;

  int32_t row_format; /* An onepass_row_format. */
  bool ue8m0; /* Round FP8 scales up to powers of two, as ONEPASS_ROWS_FP8_584 always does. */
} onepass_sparse_append_args;

ONEPASS_API onepass_status onepass_sparse_append_query(const onepass_sparse_append_args* args,
                                                       onepass_needs* needs);
ONEPASS_API onepass_status onepass_sparse_append(const onepass_sparse_append_args* args,
                                                 const onepass_context* context);

#ifdef __cplusplus
}
#endif

#endif /* ONEPASS_ATTENTION_H_ */
