// Layouts, in host memory.
#include "check.h"

static const int matrix[3][4] = {{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}};

static gdrt_layout *second_column(void) {
    gdrt_layout *layout;
    OK(gdrt_layout_subarray(sizeof(int), 2, (size_t[]){3, 4}, (size_t[]){0, 1}, (size_t[]){3, 1}, &layout));
    return layout;
}

static void each_kind_of_layout_matches_a_column(struct pair *pair) {
    gdrt_layout *column = second_column(), *targets[3];
    OK(gdrt_layout_strided(sizeof(int), 1, 1, (size_t[]){3}, (size_t[]){2}, &targets[0]));
    OK(gdrt_layout_blocks(sizeof(int), (int64_t[]){4, 0, 2}, 3, &targets[1]));
    OK(gdrt_layout_ranges((gdrt_range[]){{4 * sizeof(int), 2 * sizeof(int)}, {0, sizeof(int)}}, 2, &targets[2]));
    const int expected[3][6] = {{0, 1, 0, 5, 0, 9}, {5, 0, 9, 0, 1, 0}, {9, 0, 0, 0, 1, 5}};
    gdrt_options options = GDRT_INIT(gdrt_options);
    options.send_layout = column;
    for (int kind = 0; kind < 3; kind++) {
        int got[6] = {0};
        gdrt_request request;
        options.recv_layout = targets[kind];
        CHECK(gdrt_layout_len(targets[kind]) == 3 * sizeof(int));
        OK(gdrt_irecv(kind ? pair->to_a : gdrt_any_source(pair->b), got, sizeof got, 0, &options, &request));
        gdrt_layout_destroy(targets[kind]);
        options.recv_layout = NULL;
        OK(gdrt_send(pair->to_b, matrix, sizeof matrix, 0, &options, NULL));
        OK(gdrt_wait(&request, NULL));
        CHECK(memcmp(got, expected[kind], sizeof got) == 0);
    }
    char text[400];
    gdrt_counters counters = GDRT_INIT(gdrt_counters);
    OK(gdrt_explain_layout(pair->to_b, matrix, sizeof matrix, column, NULL, text, sizeof text));
    OK(gdrt_context_counters(pair->a, &counters));
    CHECK(strstr(text, "in 3 pieces") && counters.with_layout.messages == 3);
    gdrt_layout_destroy(column);
}

static void claims_and_exchanges_in_place_take_layouts(struct pair *pair) {
    int grid[3][4] = {{0}}, got[3];
    gdrt_layout *column = second_column();
    gdrt_options options = GDRT_INIT(gdrt_options);
    options.send_layout = options.recv_layout = column;

    gdrt_message message;
    OK(gdrt_send(pair->to_b, matrix[1], 3 * sizeof(int), 0, NULL, NULL));
    OK(gdrt_claim(pair->to_a, 0, NULL, &message, NULL));
    OK(gdrt_message_recv(&message, grid, sizeof grid, &options, NULL));

    OK(gdrt_send(pair->to_b, matrix[2], 3 * sizeof(int), 0, NULL, NULL));
    OK(gdrt_probe(pair->to_a, 0, NULL, NULL));
    OK(gdrt_sendrecv(pair->to_a, grid, sizeof grid, 0, pair->to_a, grid, sizeof grid, 0, &options, NULL));
    OK(gdrt_recv(pair->to_b, got, sizeof got, 0, NULL, NULL));
    CHECK(memcmp(got, matrix[1], sizeof got) == 0 && grid[0][0] == 0 && grid[0][1] == 8 && grid[2][1] == 10);
    gdrt_layout_destroy(column);
}

static void separate_buffers_make_one_message(struct pair *pair) {
    char head[3], *tail = malloc(4);
    gdrt_layout *list;
    gdrt_options options = GDRT_INIT(gdrt_options);
    OK(gdrt_layout_buffers((gdrt_buffer[]){{head, 3}, {NULL, 0}, {tail, 4}}, 3, &list));
    options.recv_layout = list;
    OK(gdrt_send(pair->to_b, "abcdefg", 7, 0, NULL, NULL));
    INVALID(gdrt_recv(pair->to_a, head, 3, 0, &options, NULL), "must be empty");
    OK(gdrt_recv(pair->to_a, NULL, 0, 0, &options, NULL));
    CHECK(memcmp(head, "abc", 3) == 0 && memcmp(tail, "defg", 4) == 0);
    gdrt_layout_destroy(list);
    INVALID(gdrt_layout_buffers((gdrt_buffer[]){{NULL, 1}}, 1, &list), "NULL");
    free(tail);
}

static void bad_layouts_are_refused(struct pair *pair) {
    int buffer[8];
    gdrt_layout *layout;
    INVALID(gdrt_layout_subarray(1, 1, (size_t[]){3}, NULL, (size_t[]){1}, &layout), "\"start\" is NULL");
    INVALID(gdrt_layout_blocks(4, (int64_t[]){1, -1}, 2, &layout), "negative");
    INVALID(gdrt_layout_ranges((gdrt_range[]){{8, SIZE_MAX}}, 1, &layout), "overflow");
    CHECK(layout == NULL && gdrt_layout_len(NULL) == 0);
    gdrt_layout_destroy(NULL);

    gdrt_options options = GDRT_INIT(gdrt_options);
    OK(gdrt_layout_blocks(sizeof(int), (int64_t[]){7, 7}, 2, &layout));
    options.send_layout = options.recv_layout = layout;
    INVALID(gdrt_send(pair->to_b, buffer, sizeof buffer - 1, 0, &options, NULL), "needs a buffer of");
    INVALID(gdrt_recv(pair->to_a, buffer, sizeof buffer, 0, &options, NULL), "block 7 twice");
    gdrt_layout_destroy(layout);
}

void test_layouts(void) {
    RUN(each_kind_of_layout_matches_a_column);
    RUN(claims_and_exchanges_in_place_take_layouts);
    RUN(separate_buffers_make_one_message);
    RUN(bad_layouts_are_refused);
}
