// Channels and enqueued calls. Both contexts are in this process, so each has a stream of its own.
#include "check.h"
#include "driver.h"

enum { LEN = 1000, STEPS = 4, TAG = 7 };

static void *sending, *receiving;

// Device memory with STEPS parts of LEN bytes, which all differ.
static unsigned char *parts(gdrt_context *context, unsigned seed) {
    void *device;
    unsigned char *bytes = pattern(STEPS * LEN, seed);
    OK(gdrt_alloc(context, 0, STEPS * LEN, &device));
    CU(cuMemcpyAsync(device, bytes, STEPS * LEN, sending));
    CU(cuStreamSynchronize(sending));
    free(bytes);
    return device;
}

static bool holds(const void *device, size_t len, unsigned seed) {
    unsigned char *expected = pattern(len, seed), *actual = pattern(len, seed + 1);
    CU(cuMemcpyAsync(actual, device, len, receiving));
    CU(cuStreamSynchronize(receiving));
    bool same = memcmp(actual, expected, len) == 0;
    free(expected);
    free(actual);
    return same;
}

struct ends {
    unsigned char *source, *target;
    gdrt_channel out, in;
};

static struct ends open_ends(struct pair *pair) {
    struct ends ends = {.source = parts(pair->a, 100), .target = parts(pair->b, 200)};
    gdrt_transfer matched = GDRT_INIT(gdrt_transfer);
    OK(gdrt_send_channel(pair->to_b, ends.source, LEN, TAG, NULL, &ends.out));
    OK(gdrt_recv_channel(pair->to_a, ends.target, LEN, TAG, NULL, &ends.in));
    OK(gdrt_channel_matched(ends.out, NULL));
    OK(gdrt_channel_matched(ends.in, &matched));
    CHECK(matched.peer == pair->to_a && matched.len == LEN && matched.tag == TAG && matched.path != GDRT_PATH_NONE);
    return ends;
}

static void enqueue_sends(const struct ends *ends, const unsigned char *from) {
    for (int step = 0; step < STEPS; step++) {
        CU(cuMemcpyAsync(ends->source, from + step * LEN, LEN, sending));
        OK(gdrt_channel_start(ends->out, sending));
    }
}

static void enqueue_receives(const struct ends *ends, unsigned char *to) {
    for (int step = 0; step < STEPS; step++) {
        OK(gdrt_channel_start(ends->in, receiving));
        CU(cuMemcpyAsync(to + step * LEN, ends->target, LEN, receiving));
    }
}

static void each_step_of_a_channel_has_its_own_data(struct pair *pair) {
    unsigned char *from = parts(pair->a, 1), *to = parts(pair->b, 2);
    struct ends ends = open_ends(pair);
    uint64_t steps;
    enqueue_receives(&ends, to);
    OK(gdrt_channel_check(ends.in, &steps));
    CHECK(steps == 0);
    enqueue_sends(&ends, from);
    CHECK(holds(to, STEPS * LEN, 1));
    OK(gdrt_channel_check(ends.in, &steps));
    CHECK(steps == STEPS);
    CU(cuStreamSynchronize(sending));
    OK(gdrt_channel_check(ends.out, NULL));
}

static void a_graph_outlives_the_handle_of_its_channel(struct pair *pair) {
    unsigned char *from[] = {parts(pair->a, 3), parts(pair->a, 4)}, *to = parts(pair->b, 5);
    struct ends ends = open_ends(pair);
    begin_capture(receiving);
    enqueue_receives(&ends, to);
    void *graph = end_capture(receiving);
    OK(gdrt_channel_destroy(&ends.in));
    for (unsigned replay = 0; replay < 2; replay++) {
        CU(cuGraphLaunch(graph, receiving));
        enqueue_sends(&ends, from[replay]);
        CHECK(holds(to, STEPS * LEN, 3 + replay));
    }
    CU(cuStreamSynchronize(sending));
    CU(cuGraphExecDestroy(graph));
}

static void a_close_releases_a_waiting_step(struct pair *pair) {
    struct ends ends = open_ends(pair);
    OK(gdrt_channel_start(ends.in, receiving));
    OK(gdrt_endpoint_close(pair->to_a));
    CHECK(holds(ends.target, LEN, 200));
    CHECK(gdrt_channel_check(ends.in, NULL) == GDRT_ERROR_CLOSED);
}

static void a_channel_that_cannot_match_says_why(struct pair *pair) {
    unsigned char *source = parts(pair->a, 6), *target = parts(pair->b, 7), host[8];
    gdrt_channel out, in;
    gdrt_options briefly = within(MILLISECONDS);
    OK(gdrt_send_channel(pair->to_b, source, LEN, 1, NULL, &out));
    OK(gdrt_recv_channel(pair->to_a, target, LEN + 1, 1, NULL, &in));
    CHECK(gdrt_channel_matched(out, NULL) != GDRT_OK && strstr(gdrt_last_error(), "1001"));
    CHECK(gdrt_channel_start(in, receiving) != GDRT_OK && strstr(gdrt_last_error(), "1000"));
    OK(gdrt_recv_channel(pair->to_a, target, LEN, 2, &briefly, &in));
    CHECK(gdrt_channel_matched(in, NULL) == GDRT_ERROR_TIMEOUT);
    OK(gdrt_recv_channel(pair->to_a, host, sizeof host, 3, NULL, &in));
    CHECK(gdrt_channel_matched(in, NULL) != GDRT_OK && strstr(gdrt_last_error(), "device"));
}

static void channels_start_together(struct pair *pair) {
    unsigned char *from = parts(pair->a, 1), *to = parts(pair->b, 2);
    gdrt_channel out[STEPS + 1] = {GDRT_CHANNEL_NULL}, in[STEPS];
    for (int at = 0; at < STEPS; at++) {
        OK(gdrt_send_channel(pair->to_b, from + at * LEN, LEN, TAG + at, NULL, &out[at + 1]));
        OK(gdrt_recv_channel(pair->to_a, to + at * LEN, LEN, TAG + at, NULL, &in[at]));
    }
    INVALID(gdrt_channel_start_all(NULL, 1, sending), "channels");
    INVALID(gdrt_channel_start_all(out, (size_t)-1, sending), "negative");
    OK(gdrt_channel_start_all(NULL, 0, sending));
    OK(gdrt_channel_start_all(out, STEPS + 1, sending));
    OK(gdrt_channel_start_all(in, STEPS, receiving));
    CHECK(holds(to, STEPS * LEN, 1));
    CU(cuStreamSynchronize(sending));
}

static void null_and_stale_channels_get_a_status(struct pair *pair) {
    struct ends ends = open_ends(pair);
    gdrt_channel copy = ends.out, none = 1;
    INVALID(gdrt_send_channel(NULL, ends.source, LEN, 0, NULL, &none), "endpoint");
    CHECK(none == GDRT_CHANNEL_NULL);
    INVALID(gdrt_send_channel(pair->to_b, NULL, LEN, 0, NULL, &none), "buffer is NULL");
    INVALID(gdrt_recv_channel(pair->to_a, ends.target, LEN, 0, NULL, NULL), "out");
    INVALID(gdrt_recv_channel(gdrt_any_source(pair->b), ends.target, LEN, 0, NULL, &none), "name one peer");
    INVALID(gdrt_channel_destroy(NULL), "channel");
    FAILS(gdrt_cancel(ends.out), GDRT_ERROR_STALE, "not a live request");

    OK(gdrt_channel_destroy(&ends.out));
    CHECK(ends.out == GDRT_CHANNEL_NULL);
    OK(gdrt_channel_destroy(&ends.out));
    FAILS(gdrt_channel_start(ends.out, sending), GDRT_ERROR_STALE, "not a live channel");
    FAILS(gdrt_channel_start_all(&copy, 1, sending), GDRT_ERROR_STALE, "not a live channel");
    FAILS(gdrt_channel_matched(copy, NULL), GDRT_ERROR_STALE, "not a live channel");
    FAILS(gdrt_channel_destroy(&copy), GDRT_ERROR_STALE, "not a live channel");
    gdrt_context_destroy(pair->b);
    pair->b = NULL;
    FAILS(gdrt_channel_check(ends.in, NULL), GDRT_ERROR_STALE, "not a live channel");
}

static void enqueued_calls_match_ordinary_ones(struct pair *pair) {
    unsigned char *device = parts(pair->b, 8), *bytes = pattern(LEN, 9), *echo = pattern(LEN, 10);
    gdrt_request requests[2];
    gdrt_transfer reports[2] = {GDRT_INIT(gdrt_transfer)}, got = GDRT_INIT(gdrt_transfer);
    gdrt_options with_word = {.size = sizeof with_word, .word = 42};
    OK(gdrt_enqueue_recv(gdrt_any_source(pair->b), device, 2 * LEN, TAG, receiving, NULL, &requests[0]));
    OK(gdrt_enqueue_send(pair->to_a, device, LEN, TAG, receiving, &with_word, &requests[1]));
    OK(gdrt_send(pair->to_b, bytes, LEN, TAG, NULL, NULL));
    OK(gdrt_recv(pair->to_b, echo, LEN, TAG, NULL, &got));
    OK(gdrt_wait_all(requests, 2, reports));
    CHECK(memcmp(echo, bytes, LEN) == 0 && got.word == 42);
    CHECK(reports[0].peer == pair->to_a && reports[0].len == LEN && reports[0].reason == GDRT_REASON_STREAM_ORDERED);
    free(bytes);
    free(echo);
}

static void an_enqueued_call_can_fail_or_be_cancelled(struct pair *pair) {
    unsigned char *device = parts(pair->b, 11), host[8] = {0};
    gdrt_request request;
    INVALID(gdrt_enqueue_recv(NULL, device, LEN, 0, receiving, NULL, &request), "endpoint");
    INVALID(gdrt_enqueue_send(pair->to_a, device, LEN, 0, receiving, NULL, NULL), "out");
    CHECK(gdrt_enqueue_send(pair->to_a, host, sizeof host, 0, receiving, NULL, &request) != GDRT_OK);
    CHECK(request == GDRT_REQUEST_NULL && strstr(gdrt_last_error(), "device"));
    OK(gdrt_enqueue_recv(pair->to_a, device, LEN, 0, receiving, NULL, &request));
    OK(gdrt_cancel(request));
    CHECK(gdrt_wait(&request, NULL) == GDRT_ERROR_CANCELLED && holds(device, LEN, 11));
}

static int all_gather_alone(void *user, const void *mine, void *all, size_t len) {
    (void)user;
    memcpy(all, mine, len);
    return 0;
}

// One rank, whose rows wrap around and whose columns do not.
static void a_halo_takes_the_opposite_rows(struct pair *pair) {
    int values[4][3] = {{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {9, 10, 11}};
    const int expected[4][3] = {{0, 7, 2}, {3, 4, 5}, {6, 7, 8}, {9, 4, 11}};
    const size_t shape[] = {4, 3}, widths[] = {1, 1};
    gdrt_world *world;
    gdrt_endpoint *neighbours[4];
    gdrt_halo *halo;
    void *grid = parts(pair->a, 0);
    OK(gdrt_world_create(pair->a, 0, 1, all_gather_alone, NULL, &world));
    INVALID(gdrt_world_neighbours(world, 2, (int[]){2, 1}, (int[]){1, 0}, neighbours), "[2, 1]");
    OK(gdrt_world_neighbours(world, 2, (int[]){1, 1}, (int[]){1, 0}, neighbours));
    CHECK(neighbours[0] && neighbours[0] == neighbours[1] && !neighbours[2] && !neighbours[3]);
    INVALID(gdrt_halo_open(pair->a, grid, LEN, sizeof(int), 2, shape, widths, neighbours, &halo), "1000 bytes");
    INVALID(gdrt_halo_open(pair->b, grid, sizeof values, sizeof(int), 2, shape, widths, neighbours, &halo), "context");
    INVALID(gdrt_halo_start(halo, sending), "halo");
    OK(gdrt_halo_open(pair->a, grid, sizeof values, sizeof(int), 2, shape, widths, neighbours, &halo));
    OK(gdrt_halo_start(halo, sending));
    CU(cuMemcpyAsync(grid, values, sizeof values, sending));
    OK(gdrt_halo_exchange(halo, sending));
    OK(gdrt_halo_check(halo));
    CU(cuMemcpy(values, grid, sizeof values));
    CHECK(memcmp(values, expected, sizeof values) == 0);
    gdrt_halo_destroy(halo);
    gdrt_halo_destroy(NULL);
}

void test_streams(void) {
    use_gpu(0);
    CU(cuStreamCreate(&sending, NON_BLOCKING));
    CU(cuStreamCreate(&receiving, NON_BLOCKING));
    RUN(each_step_of_a_channel_has_its_own_data);
    RUN(a_graph_outlives_the_handle_of_its_channel);
    RUN(a_close_releases_a_waiting_step);
    RUN(a_channel_that_cannot_match_says_why);
    RUN(channels_start_together);
    RUN(a_halo_takes_the_opposite_rows);
    RUN(null_and_stale_channels_get_a_status);
    RUN(enqueued_calls_match_ordinary_ones);
    RUN(an_enqueued_call_can_fail_or_be_cancelled);
}
