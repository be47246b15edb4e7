// Collectives, between two ranks that are threads.
#include <pthread.h>

#include "check.h"

struct seat {
    gdrt_context *context;
    gdrt_endpoint *peer;
    int rank;
};

static int swap_records(void *user, const void *mine, void *all, size_t len) {
    struct seat *seat = user;
    memcpy((char *)all + seat->rank * len, mine, len);
    return gdrt_send(seat->peer, mine, len, 0, NULL, NULL) ||
           gdrt_recv(seat->peer, (char *)all + (1 - seat->rank) * len, len, 0, NULL, NULL);
}

static void each_type_and_operation_has_its_number(gdrt_world *world, int rank) {
#define MAX_IS(type, number, first, second, expected)                                                                  \
    do {                                                                                                               \
        type values[2] = {rank ? second : first, 7};                                                                   \
        OK(gdrt_world_all_reduce(world, values, values, 2, number, GDRT_OP_MAX, NULL));                                \
        CHECK(values[0] == expected && values[1] == 7);                                                                \
    } while (0)
    MAX_IS(int8_t, GDRT_TYPE_INT8, -1, 1, 1);
    MAX_IS(uint8_t, GDRT_TYPE_UINT8, UINT8_MAX, 1, UINT8_MAX);
    MAX_IS(int16_t, GDRT_TYPE_INT16, -1, 1, 1);
    MAX_IS(uint16_t, GDRT_TYPE_UINT16, UINT16_MAX, 1, UINT16_MAX);
    MAX_IS(int32_t, GDRT_TYPE_INT32, -1, 1, 1);
    MAX_IS(uint32_t, GDRT_TYPE_UINT32, UINT32_MAX, 1, UINT32_MAX);
    MAX_IS(int64_t, GDRT_TYPE_INT64, -1, 1, 1);
    MAX_IS(uint64_t, GDRT_TYPE_UINT64, UINT64_MAX, 1, UINT64_MAX);
    // These bits are a NaN as a half, and a number as a bfloat16.
    MAX_IS(uint16_t, GDRT_TYPE_HALF, 0xfd00, 1, 0x7e00);
    MAX_IS(uint16_t, GDRT_TYPE_BFLOAT16, 0xfd00, 0xfc00, 0xfc00);
    MAX_IS(float, GDRT_TYPE_FLOAT, -2, -1, -1);
    MAX_IS(double, GDRT_TYPE_DOUBLE, -2, -1, -1);
    const gdrt_op ops[] = {GDRT_OP_SUM, GDRT_OP_PRODUCT, GDRT_OP_MIN, GDRT_OP_AVERAGE};
    const double ours = rank ? 5 : 3, expected[] = {8, 15, 3, 4};
    for (int at = 0; at < 4; at++) {
        double result;
        OK(gdrt_world_all_reduce(world, &ours, &result, 1, GDRT_TYPE_DOUBLE, ops[at], NULL));
        CHECK(result == expected[at]);
    }
}

static void each_collective_moves_its_parts(gdrt_world *world, int rank) {
    const char *ours = rank ? "wxyz" : "abcd";
    char got[9] = "";
    const int32_t counts[] = {1, 2, 3 + rank, 4};
    int32_t part[2];
    OK(gdrt_world_reduce_scatter(world, counts, part, 2, GDRT_TYPE_INT32, GDRT_OP_SUM, NULL));
    CHECK(part[0] == (rank ? 7 : 2) && part[1] == (rank ? 8 : 4));
    const size_t sent[2][2] = {{1, 3}, {0, 1}}, received[2][2] = {{1, 0}, {3, 1}};
    OK(gdrt_world_all_to_all_uneven(world, ours, sent[rank], got, received[rank], NULL));
    CHECK(strcmp(got, rank ? "bcdw" : "a") == 0);
    OK(gdrt_world_all_to_all(world, ours, got, 2, NULL));
    CHECK(strcmp(got, rank ? "cdyz" : "abwx") == 0);
    OK(gdrt_world_broadcast(world, got, 4, 1, NULL));
    CHECK(strcmp(got, "cdyz") == 0);
    OK(gdrt_world_all_gather(world, ours, got, 4, NULL));
    CHECK(strcmp(got, "abcdwxyz") == 0);
    gdrt_counters counters = GDRT_INIT(gdrt_counters);
    OK(gdrt_world_counters(world, &counters));
    CHECK(counters.sent[GDRT_PATH_HOST].messages > 0);
}

static void one_ranks_bad_argument_is_an_error_on_both(gdrt_world *world, int rank) {
    float value = 1;
    gdrt_options unsized = {0};
#define SUM(input, count, type, op, options) gdrt_world_all_reduce(world, input, &value, count, type, op, options)
#define REFUSED(call, words)                                                                                           \
    INVALID(rank ? call : SUM(&value, 1, GDRT_TYPE_FLOAT, GDRT_OP_SUM, NULL), rank ? words : "arguments of rank 1")
    REFUSED(SUM(&value, 1, GDRT_OP_SUM, GDRT_TYPE_FLOAT, NULL), "no GDRT_TYPE_");
    REFUSED(SUM(&value, 1, GDRT_TYPE_FLOAT, 0, NULL), "no GDRT_OP_");
    REFUSED(SUM(NULL, 1, GDRT_TYPE_FLOAT, GDRT_OP_SUM, NULL), "NULL");
    REFUSED(SUM(&value, -1, GDRT_TYPE_FLOAT, GDRT_OP_SUM, NULL), "negative");
    REFUSED(SUM(&value, 1, GDRT_TYPE_FLOAT, GDRT_OP_SUM, &unsized), "GDRT_INIT");
    REFUSED(gdrt_world_broadcast(world, &value, 4, -1, NULL), "root");
    REFUSED(gdrt_world_split(world, 0, 0, NULL, NULL), "out");
    OK(SUM(&value, 1, GDRT_TYPE_FLOAT, GDRT_OP_SUM, NULL));
    CHECK(value == 2);
}

static void *take_part(void *user) {
    struct seat *seat = user;
    gdrt_world *world, *reversed;
    OK(gdrt_world_create(seat->context, seat->rank, 2, swap_records, seat, &world));
    each_type_and_operation_has_its_number(world, seat->rank);
    one_ranks_bad_argument_is_an_error_on_both(world, seat->rank);
    OK(gdrt_world_split(world, 7, -seat->rank, NULL, &reversed));
    CHECK(gdrt_world_rank(reversed) == 1 - seat->rank);
    each_collective_moves_its_parts(reversed, 1 - seat->rank);
    if (seat->rank == 0) {
        gdrt_options options = within(MILLISECONDS);
        FAILS(gdrt_world_broadcast(reversed, NULL, 0, 0, &options), GDRT_ERROR_TIMEOUT, "waiting for rank 0");
        OK(gdrt_world_abort(world));
    }
    FAILS(gdrt_world_barrier(world), seat->rank ? GDRT_ERROR_PEER_FAILED : GDRT_ERROR_CANCELLED, "aborted");
    return NULL;
}

static void two_ranks_run_collectives(struct pair *pair) {
    struct seat seats[] = {{pair->a, pair->to_b, 0}, {pair->b, pair->to_a, 1}};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, take_part, &seats[1]) == 0);
    take_part(&seats[0]);
    CHECK(pthread_join(thread, NULL) == 0);
}

void test_collectives(void) {
    RUN(two_ranks_run_collectives);
}
