// What the provider's C tests share.
#ifndef CHECK_H
#define CHECK_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

static inline void check(bool passed, const char *what, const char *file, int line) {
    if (!passed) {
        fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
        _Exit(1);
    }
}

#endif
