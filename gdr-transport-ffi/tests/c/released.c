// A program that was built against the first release passes structs of these sizes, however they have grown since.
#include "check.h"

// Exactly that long, so that the address checker sees any access past the end.
static void *released(size_t size) {
    size_t *first_field = calloc(1, size);
    CHECK(first_field != NULL);
    *first_field = size;
    return first_field;
}

static void the_first_releases_structs_still_work(struct pair *pair) {
    gdrt_config *config = released(16);
    gdrt_options *options = released(48);
    gdrt_transfer *transfer = released(64);
    gdrt_explanation *explanation = released(96);
    gdrt_counters *counters = released(808);

    gdrt_context *context;
    OK(gdrt_context_create(config, &context));
    gdrt_context_destroy(context);

    char byte;
    options->word = 5;
    OK(gdrt_send(pair->to_b, "x", 1, 0, options, NULL));
    OK(gdrt_recv(pair->to_a, &byte, 1, 0, options, transfer));
    CHECK(transfer->word == 5 && transfer->path == GDRT_PATH_HOST);
    OK(gdrt_explain(pair->to_b, &byte, 1, explanation, NULL, 0));
    CHECK(explanation->path == GDRT_PATH_HOST);
    OK(gdrt_context_counters(pair->b, counters));
    CHECK(counters->received[GDRT_PATH_HOST].messages == 1);

    void *all[] = {config, options, transfer, explanation, counters};
    for (size_t at = 0; at < sizeof all / sizeof *all; at++) free(all[at]);
}

void test_released(void) {
    RUN(the_first_releases_structs_still_work);
}
