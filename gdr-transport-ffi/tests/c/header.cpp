// The header is clean C++, its functions have C linkage, and released layouts and signatures never change.
#include <gdrtransport.h>

#include <cstddef>
#include <type_traits>

static_assert(offsetof(gdrt_config, settings) == 8);
static_assert(offsetof(gdrt_options, stream) == 32 && offsetof(gdrt_options, word) == 40);
static_assert(offsetof(gdrt_transfer, status) == 40 && offsetof(gdrt_transfer, copier) == 60);
static_assert(offsetof(gdrt_explanation, why_not) == 32);
static_assert(offsetof(gdrt_counters, mappings_closed) == 800);
static_assert(sizeof(gdrt_address) == 256 && sizeof(gdrt_traffic) == 16 && GDRT_OK == 0);

#define SIGNATURE(function, ...) static_assert(std::is_same_v<decltype(function), __VA_ARGS__>)
SIGNATURE(gdrt_context_create, gdrt_status(const gdrt_config *, gdrt_context **));
SIGNATURE(gdrt_listen, gdrt_status(gdrt_context *, const char *, gdrt_listener **));
SIGNATURE(gdrt_accept, gdrt_status(gdrt_listener *, gdrt_endpoint **));
SIGNATURE(gdrt_connect, gdrt_status(gdrt_context *, const char *, gdrt_endpoint **));
SIGNATURE(gdrt_send,
          gdrt_status(gdrt_endpoint *, const void *, size_t, uint64_t, const gdrt_options *, gdrt_transfer *));
SIGNATURE(gdrt_recv, gdrt_status(gdrt_endpoint *, void *, size_t, uint64_t, const gdrt_options *, gdrt_transfer *));
SIGNATURE(gdrt_last_error, const char *());
SIGNATURE(gdrt_context_destroy, void(gdrt_context *));

int main() {
    gdrt_config config = GDRT_INIT(gdrt_config);
    gdrt_context *context = nullptr;
    gdrt_status status = gdrt_context_create(&config, &context);
    gdrt_context_destroy(context);
    return status;
}
