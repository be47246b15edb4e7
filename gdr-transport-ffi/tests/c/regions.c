// Regions, in host memory.
#include "check.h"

static void gets_and_puts_take_layouts_and_notify(struct pair *pair) {
    int cache[6] = {10, 11, 12, 13, 14, 15}, ours[4] = {0};
    gdrt_key key;
    gdrt_region *region;
    gdrt_layout *theirs, *local;
    OK(gdrt_expose(pair->b, cache, sizeof cache, true, &key, &region));
    OK(gdrt_layout_blocks(sizeof(int), (int64_t[]){4, 1}, 2, &theirs));
    OK(gdrt_layout_blocks(sizeof(int), (int64_t[]){0, 3}, 2, &local));

    gdrt_options options = GDRT_INIT(gdrt_options);
    gdrt_transfer transfer = GDRT_INIT(gdrt_transfer);
    options.send_layout = theirs, options.recv_layout = local;
    options.notify_tag = 7, options.word = 9;
    INVALID(gdrt_get(pair->to_b, &key, 0, ours, sizeof ours, &options, NULL), "GDRT_OPTION_NOTIFY");
    options.flags = GDRT_OPTION_NOTIFY;
    OK(gdrt_get(pair->to_b, &key, sizeof(int), ours, sizeof ours, &options, &transfer));
    CHECK(memcmp(ours, (int[]){15, 0, 0, 12}, sizeof ours) == 0 && transfer.len == 2 * sizeof(int));
    OK(gdrt_recv(pair->to_a, NULL, 0, 7, NULL, &transfer));
    CHECK(transfer.word == 9 && transfer.len == 0);

    gdrt_request request;
    options.send_layout = local, options.recv_layout = theirs;
    OK(gdrt_iput(pair->to_b, &key, 0, ours, sizeof ours, &options, &request));
    OK(gdrt_recv(pair->to_a, NULL, 0, 7, NULL, NULL));
    CHECK(memcmp(cache, (int[]){10, 12, 12, 13, 15, 15}, sizeof cache) == 0);
    OK(gdrt_wait(&request, NULL));

    OK(gdrt_put(pair->to_b, &key, 2 * sizeof(int), (int[]){77}, sizeof(int), NULL, NULL));
    OK(gdrt_iget(pair->to_b, &key, sizeof(int), ours, sizeof ours, NULL, &request));
    OK(gdrt_wait(&request, NULL));
    CHECK(memcmp(ours, (int[]){12, 77, 13, 15}, sizeof ours) == 0);
    gdrt_region_destroy(region);

    gdrt_counters counters = GDRT_INIT(gdrt_counters);
    OK(gdrt_context_counters(pair->b, &counters));
    CHECK(counters.served.messages == 4);
    gdrt_layout_destroy(theirs);
    gdrt_layout_destroy(local);
}

static void bad_keys_and_ranges_are_refused(struct pair *pair) {
    static char cache[8];
    char byte = 1;
    gdrt_key key, stale;
    gdrt_region *region;
    gdrt_request request;
    OK(gdrt_expose(pair->b, cache, sizeof cache, true, &stale, &region));
    gdrt_region_destroy(region);
    gdrt_region_destroy(NULL);
    INVALID(gdrt_expose(pair->b, NULL, 1, false, &key, &region), "NULL");
    // The context's end destroys this one.
    OK(gdrt_expose(pair->b, cache, sizeof cache, false, &key, &region));

    INVALID(gdrt_put(pair->to_b, &stale, 0, &byte, 1, NULL, NULL), "no region with this key");
    INVALID(gdrt_iput(pair->to_b, &key, 0, &byte, 1, NULL, &request), "reading only");
    INVALID(gdrt_get(pair->to_b, &key, 8, &byte, 1, NULL, NULL), "run past the region");
    INVALID(gdrt_get(pair->to_b, NULL, 0, &byte, 1, NULL, NULL), "\"key\" is NULL");
    CHECK(cache[0] == 0 && byte == 1 && request == GDRT_REQUEST_NULL);
}

void test_regions(void) {
    RUN(gets_and_puts_take_layouts_and_notify);
    RUN(bad_keys_and_ranges_are_refused);
}
