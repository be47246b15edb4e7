// Tests of the C interface: `host` needs nothing, and `device` needs a CUDA driver.
#include "check.h"

void check(bool passed, const char *what, const char *file, int line) {
    if (!passed) {
        fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, what, gdrt_last_error());
        abort();
    }
}

gdrt_context *context_with(const char *setting) {
    const char *settings[] = {"GDRT_CLOSE_TIMEOUT=200ms", setting, NULL};
    gdrt_config config = GDRT_INIT(gdrt_config);
    config.settings = settings;
    gdrt_context *context;
    OK(gdrt_context_create(&config, &context));
    return context;
}

// Only the contexts are destroyed, so the leak checker sees whether they free everything else.
void with_pair(void (*test)(struct pair *)) {
    struct pair pair = {.a = context_with(NULL), .b = context_with(NULL)};
    OK(gdrt_listen(pair.b, "127.0.0.1:0", &pair.listener));
    OK(gdrt_connect(pair.a, gdrt_listener_address(pair.listener), &pair.to_b));
    OK(gdrt_accept(pair.listener, &pair.to_a));
    test(&pair);
    gdrt_context_destroy(pair.a);
    gdrt_context_destroy(pair.b);
}

gdrt_options within(uint64_t timeout_ns) {
    gdrt_options options = GDRT_INIT(gdrt_options);
    options.flags = GDRT_OPTION_TIMEOUT;
    options.timeout_ns = timeout_ns;
    return options;
}

unsigned char *pattern(size_t len, unsigned seed) {
    unsigned char *bytes = malloc(len);
    CHECK(bytes != NULL);
    for (size_t at = 0; at < len; at++) bytes[at] = (unsigned char)(at % 251 + seed);
    return bytes;
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "host") == 0) {
        test_contexts();
        test_arguments();
        test_released();
        test_messages();
        test_layouts();
        test_regions();
        test_requests();
        test_collectives();
    } else if (argc == 2 && strcmp(argv[1], "device") == 0) {
        test_device();
        test_streams();
    } else {
        fprintf(stderr, "usage: %s host|device\n", argv[0]);
        return 2;
    }
    return 0;
}
