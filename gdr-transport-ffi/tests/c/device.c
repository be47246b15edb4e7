// Device memory and streams.
#include "check.h"
#include "driver.h"

static void *stream;

static void copy(void *to, const void *from, size_t len) {
    CU(cuMemcpyAsync(to, from, len, stream));
    CU(cuStreamSynchronize(stream));
}

static bool holds(const void *device, const unsigned char *expected) {
    unsigned char *actual = pattern(LARGE, 200);
    copy(actual, device, LARGE);
    bool same = memcmp(actual, expected, LARGE) == 0;
    free(actual);
    return same;
}

static void device_memory_takes_the_path_that_explain_gives(struct pair *pair) {
    void *source, *target;
    unsigned char *bytes = pattern(LARGE, 1);
    CU(cuMemAlloc(&source, LARGE));
    OK(gdrt_alloc(pair->b, 0, LARGE, &target));
    copy(source, bytes, LARGE);
    OK(gdrt_warm_up(pair->to_b, 0));
    OK(gdrt_register(pair->a, source, LARGE));

    gdrt_request request;
    gdrt_explanation explanation = GDRT_INIT(gdrt_explanation);
    gdrt_transfer got = GDRT_INIT(gdrt_transfer);
    OK(gdrt_explain(pair->to_b, source, LARGE, &explanation, NULL, 0));
    OK(gdrt_isend(pair->to_b, source, LARGE, 0, NULL, &request));
    OK(gdrt_recv(pair->to_a, target, LARGE, 0, NULL, &got));
    OK(gdrt_wait(&request, NULL));
    CHECK(holds(target, bytes) && explanation.path == got.path);
    if (got.link == GDRT_LINK_TCP) {
        CHECK(got.path == GDRT_PATH_STAGED && got.method == GDRT_METHOD_PIPELINED);
    } else {
        CHECK(got.path == GDRT_PATH_CUDA_IPC && got.method == GDRT_METHOD_DIRECT && got.copier == GDRT_COPIER_NONE);
    }
    INVALID(gdrt_send(pair->to_b, source, LARGE + 1, 0, NULL, NULL), "past its device allocation");
    OK(gdrt_release(pair->a, source, LARGE));
    CU(cuMemFree(source));
    free(bytes);
}

static void a_staged_transfer_names_its_copier(struct pair *pair) {
    void *target;
    unsigned char *bytes = pattern(LARGE, 2);
    gdrt_request request;
    gdrt_transfer got = GDRT_INIT(gdrt_transfer);
    gdrt_counters counters = GDRT_INIT(gdrt_counters);
    OK(gdrt_alloc(pair->b, 0, LARGE, &target));
    OK(gdrt_irecv(pair->to_a, target, LARGE, 0, NULL, &request));
    OK(gdrt_send(pair->to_b, bytes, LARGE, 0, NULL, NULL));
    OK(gdrt_wait(&request, &got));
    OK(gdrt_context_counters(pair->b, &counters));
    CHECK(holds(target, bytes) && got.path == GDRT_PATH_STAGED && got.copier == GDRT_COPIER_COPY_ENGINE);
    CHECK(counters.staged_bytes == LARGE && counters.copied[GDRT_COPIER_COPY_ENGINE].bytes == LARGE);
    free(bytes);
}

// Long enough that a transfer which ignored the stream would overtake it.
static void queue_slow_copy(void *to, const void *from, void *scratch, void *on) {
    for (int round = 0; round < 200; round++) CU(cuMemcpyAsync(scratch, from, LARGE, on));
    CU(cuMemcpyAsync(to, from, LARGE, on));
}

static void transfers_wait_for_the_stream(struct pair *pair) {
    void *old, *new, *source, *target, *scratch, **buffers[] = {&old, &new, &source, &target, &scratch};
    for (int at = 0; at < 5; at++) OK(gdrt_alloc(pair->a, 0, LARGE, buffers[at]));
    unsigned char *old_bytes = pattern(LARGE, 3), *new_bytes = pattern(LARGE, 4);
    copy(old, old_bytes, LARGE);
    copy(new, new_bytes, LARGE);
    OK(gdrt_warm_up(pair->to_b, 0));

    void *streams[] = {stream, NULL};
    for (int at = 0; at < 2; at++) {
        gdrt_options after = {.size = sizeof after, .flags = GDRT_OPTION_STREAM, .stream = streams[at]};
        gdrt_request request;
        gdrt_message message;
        copy(source, old, LARGE);
        queue_slow_copy(source, new, scratch, after.stream);
        OK(gdrt_isend(pair->to_b, source, LARGE, 0, &after, &request));
        OK(gdrt_recv(pair->to_a, target, LARGE, 0, NULL, NULL));
        OK(gdrt_wait(&request, NULL));
        CHECK(holds(target, new_bytes));

        OK(gdrt_isend(pair->to_b, source, LARGE, 0, NULL, &request));
        OK(gdrt_claim(pair->to_a, 0, NULL, &message, NULL));
        queue_slow_copy(target, old, scratch, after.stream);
        OK(gdrt_message_recv(&message, target, LARGE, &after, NULL));
        OK(gdrt_wait(&request, NULL));
        CU(cuStreamSynchronize(after.stream));
        CHECK(holds(target, new_bytes));
    }
    free(old_bytes);
    free(new_bytes);
}

void test_device(void) {
    use_gpu(0);
    CU(cuStreamCreate(&stream, 0));
    RUN(device_memory_takes_the_path_that_explain_gives);
    RUN(a_staged_transfer_names_its_copier);
    RUN(transfers_wait_for_the_stream);
}
