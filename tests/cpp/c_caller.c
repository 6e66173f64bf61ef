/* A C11 program that lists the visible columns of a mask through the shared library. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "onepass/onepass.h"

static int fail(const char* reason) {
  (void)puts(reason);
  return EXIT_FAILURE;
}

int main(void) {
  float mask[] = {-INFINITY, 0, -INFINITY, 0};
  int32_t indices[3] = {0};
  int32_t count = 0;
  const onepass_mask_to_indices_args args = {
      .struct_size = sizeof(args),
      .mask = {mask, ONEPASS_FLOAT32, .rank = 2, .shape = {1, 4}, .strides = {4, 1}},
      .indices = {indices, ONEPASS_INT32, .rank = 2, .shape = {1, 3}, .strides = {3, 1}},
      .counts = {&count, ONEPASS_INT32, .rank = 1, .shape = {1}, .strides = {1}},
      .group = 1};
  if (onepass_mask_to_indices(&args, NULL) != ONEPASS_OK) return fail(onepass_last_error());

  const int32_t expected[] = {1, 3, -1};
  if (memcmp(indices, expected, sizeof(expected)) != 0) return fail("wrong indices");
  return count == 2 ? EXIT_SUCCESS : fail("wrong count");
}
