// What the tests of the C interface share.
#ifndef CHECK_H
#define CHECK_H

#include <gdrtransport.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == GDRT_OK)
// The call must return `status`, and leave a message that contains `words`.
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(gdrt_last_error(), words))
#define INVALID(call, words) FAILS(call, GDRT_ERROR_INVALID_ARGUMENT, words)
#define RUN(test) (printf("%s\n", #test), fflush(stdout), with_pair(test))

#define MILLISECONDS UINT64_C(1000000)
#define LARGE ((size_t)1 << 20)

// Two contexts of this process, connected through a listener.
struct pair {
    gdrt_context *a, *b;
    gdrt_endpoint *to_b, *to_a;
    gdrt_listener *listener;
};

void check(bool passed, const char *what, const char *file, int line);
void with_pair(void (*test)(struct pair *));
gdrt_context *context_with(const char *setting);
gdrt_options within(uint64_t timeout_ns);
// `len` bytes from malloc that depend on `seed`.
unsigned char *pattern(size_t len, unsigned seed);

void test_arguments(void);
void test_released(void);
void test_messages(void);
void test_layouts(void);
void test_regions(void);
void test_requests(void);
void test_contexts(void);
void test_collectives(void);
void test_device(void);
void test_streams(void);

#endif
