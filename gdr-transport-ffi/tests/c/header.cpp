// The header is clean C++, its functions have C linkage, and the layouts that were released never change.
#include <gdrtransport.h>

#include <cstddef>

static_assert(offsetof(gdrt_config, settings) == 8);
static_assert(offsetof(gdrt_options, stream) == 32 && offsetof(gdrt_options, word) == 40);
static_assert(offsetof(gdrt_transfer, status) == 40 && offsetof(gdrt_transfer, copier) == 60);
static_assert(offsetof(gdrt_explanation, why_not) == 32);
static_assert(offsetof(gdrt_counters, mappings_closed) == 800);
static_assert(sizeof(gdrt_address) == 256 && sizeof(gdrt_traffic) == 16 && GDRT_OK == 0);

int main() {
    gdrt_config config = GDRT_INIT(gdrt_config);
    gdrt_context *context = nullptr;
    gdrt_status status = gdrt_context_create(&config, &context);
    gdrt_context_destroy(context);
    return status;
}
