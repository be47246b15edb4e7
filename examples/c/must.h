// Ends the program with the library's message if a call fails.
#ifndef MUST_H
#define MUST_H

#include <gdrtransport.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(call) must(call, __FILE__, __LINE__)

static inline void must(gdrt_status status, const char *file, int line) {
    if (status != GDRT_OK) {
        fprintf(stderr, "%s:%d: %s: %s\n", file, line, gdrt_status_name(status), gdrt_last_error());
        exit(1);
    }
}

#endif
