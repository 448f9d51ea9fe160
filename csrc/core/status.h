// Errors. A function returns a Status and leaves its message with the calling thread.
#pragma once

#include "core/language.h"

BEGIN_C

typedef enum {
  OK = 0,
  BAD_TYPE,         // TypeError
  BAD_VALUE,        // ValueError
  NOT_BUILT,        // NotImplementedError
  NO_MEMORY,        // MemoryError
  RUNTIME_FAILURE,  // RuntimeError
  ALREADY_RAISED,   // a Python exception is pending
} Status;

// Records the message and returns `status`.
Status fail(Status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *last_failure(void);

#define TRY(expression)                  \
  do {                                   \
    const Status status_ = (expression); \
    if (status_ != OK) return status_;   \
  } while (0)

#define REQUIRE(condition, ...)                            \
  do {                                                     \
    if (!(condition)) return fail(BAD_VALUE, __VA_ARGS__); \
  } while (0)

END_C
