// Malformed calls get a status and a message, and have no effect.
#include "check.h"

static void null_is_an_error_that_names_the_argument(struct pair *pair) {
    gdrt_endpoint *endpoint = pair->to_b;
    gdrt_listener *listener;
    gdrt_request request = 1;
    gdrt_world *world;
    uint64_t value;
    bool flag;
    void *memory;
    INVALID(gdrt_context_create(NULL, NULL), "\"out\" is NULL");
    INVALID(gdrt_listen(NULL, "127.0.0.1:0", &listener), "context");
    INVALID(gdrt_listen(pair->a, NULL, &listener), "host_port");
    INVALID(gdrt_connect(pair->a, "\xff", &endpoint), "UTF-8");
    CHECK(endpoint == NULL);
    INVALID(gdrt_accept(NULL, &endpoint), "listener");
    INVALID(gdrt_connect_to(pair->a, NULL, &endpoint), "address");
    INVALID(gdrt_context_address(pair->a, NULL), "out");
    INVALID(gdrt_send(NULL, "x", 1, 0, NULL, NULL), "endpoint");
    INVALID(gdrt_send(pair->to_b, NULL, 1, 0, NULL, NULL), "buffer is NULL");
    INVALID(gdrt_recv(NULL, &value, 1, 0, NULL, NULL), "endpoint");
    INVALID(gdrt_sendrecv(pair->to_b, "x", 1, 0, NULL, &value, 1, 0, NULL, NULL), "from");
    INVALID(gdrt_isend(pair->to_b, "x", 1, 0, NULL, NULL), "out");
    INVALID(gdrt_irecv(pair->to_b, NULL, 1, 0, NULL, &request), "buffer is NULL");
    CHECK(request == GDRT_REQUEST_NULL);
    INVALID(gdrt_test(&request, NULL, NULL), "done");
    INVALID(gdrt_wait(NULL, NULL), "request");
    INVALID(gdrt_wait_any(&request, 1, NULL, NULL), "index");
    INVALID(gdrt_wait_all(NULL, 1, NULL), "requests");
    INVALID(gdrt_wait_all(&request, (size_t)-1, NULL), "negative");
    INVALID(gdrt_try_probe(pair->to_b, 0, NULL, NULL, NULL), "found");
    INVALID(gdrt_claim(pair->to_b, 0, NULL, NULL, NULL), "out");
    INVALID(gdrt_message_recv(NULL, &value, 1, NULL, NULL), "message");
    INVALID(gdrt_queue_next(NULL, 0, &flag, &value, NULL), "queue");
    INVALID(gdrt_explain(pair->to_b, "x", 1, NULL, NULL, 1), "text");
    INVALID(gdrt_context_counters(pair->a, NULL), "out");
    INVALID(gdrt_alloc(pair->a, -2, 1, &memory), "GDRT_HOST");
    INVALID(gdrt_progress(NULL, NULL), "context");
    INVALID(gdrt_world_create(pair->a, 0, 1, NULL, NULL, &world), "all_gather");
    INVALID(gdrt_send(gdrt_any_source(pair->a), "x", 1, 0, NULL, NULL), "only receives");
    CHECK(gdrt_world_rank(NULL) == -1 && gdrt_queue_fd(NULL) == -1 && gdrt_any_source(NULL) == NULL);
    gdrt_context_destroy(NULL);
    gdrt_endpoint_destroy(NULL);
    gdrt_listener_destroy(NULL);
    gdrt_queue_destroy(NULL);
    gdrt_world_destroy(NULL);

    gdrt_address damaged = {{0}};
    INVALID(gdrt_connect_to(pair->a, &damaged, &endpoint), "not an address");
}

static void an_unusable_buffer_fails_before_anything_is_waited_for(struct pair *pair) {
    char byte = 0;
    gdrt_request request;
    gdrt_options matched = within(50 * MILLISECONDS);
    matched.flags |= GDRT_OPTION_SYNCHRONOUS;
    INVALID(gdrt_sendrecv(pair->to_b, "x", 1, 0, pair->to_b, &byte, SIZE_MAX, 0, &matched, NULL), "address space");
    INVALID(gdrt_isend(pair->to_b, &byte, SIZE_MAX, 0, NULL, &request), "address space");
    INVALID(gdrt_irecv(pair->to_a, &byte, SIZE_MAX, 0, NULL, &request), "address space");
    CHECK(request == GDRT_REQUEST_NULL);
}

static void a_short_struct_is_refused_before_anything_moves(struct pair *pair) {
    gdrt_config config = {.size = sizeof config - 1};
    gdrt_options options = {.size = 0};
    gdrt_counters counters = {.size = 8};
    gdrt_context *context;
    INVALID(gdrt_context_create(&config, &context), "GDRT_INIT(gdrt_config)");
    INVALID(gdrt_send(pair->to_b, "1", 1, 0, &options, NULL), "gdrt_options.size is 0");
    INVALID(gdrt_context_counters(pair->a, &counters), "gdrt_counters.size");

    char byte;
    gdrt_transfer transfer = {.size = 16, .len = 99};
    OK(gdrt_send(pair->to_b, "2", 1, 0, NULL, NULL));
    INVALID(gdrt_recv(pair->to_a, &byte, 1, 0, NULL, &transfer), "gdrt_transfer.size");
    CHECK(transfer.len == 99);
    transfer.size = (size_t)-1;
    INVALID(gdrt_recv(pair->to_a, &byte, 1, 0, NULL, &transfer), "gdrt_transfer.size");
    OK(gdrt_recv(pair->to_a, &byte, 1, 0, NULL, NULL));
    CHECK(byte == '2');
}

static void a_longer_struct_works_while_its_new_fields_are_zero(struct pair *pair) {
    struct {
        gdrt_options known;
        uint64_t newer;
    } options = {{.size = sizeof options, .word = 5}, 1};
    struct {
        gdrt_transfer known;
        uint64_t newer;
    } got[2] = {{{.size = sizeof got[0]}, 1}, {{.size = 7}, 7}};
    FAILS(gdrt_send(pair->to_b, "x", 1, 0, &options.known, NULL), GDRT_ERROR_UNSUPPORTED, "newer library");
    FAILS(gdrt_probe(pair->to_a, 0, NULL, &got[0].known), GDRT_ERROR_UNSUPPORTED, "newer library");

    char byte;
    gdrt_request requests[2];
    options.newer = got[0].newer = 0;
    OK(gdrt_isend(pair->to_b, "x", 1, 0, &options.known, &requests[0]));
    OK(gdrt_irecv(pair->to_a, &byte, 1, 0, NULL, &requests[1]));
    OK(gdrt_wait_all(requests, 2, &got[0].known));
    CHECK(got[1].known.size == sizeof got[1] && got[1].known.word == 5 && got[1].newer == 0);
}

static void an_option_is_never_silently_ignored(struct pair *pair) {
    gdrt_options options = GDRT_INIT(gdrt_options);
    options.timeout_ns = 1;
    INVALID(gdrt_probe(pair->to_a, 0, &options, NULL), "add GDRT_OPTION_TIMEOUT");
    options.flags = UINT64_C(1) << 40;
    gdrt_transfer transfer = {.size = sizeof transfer, .len = 99};
    FAILS(gdrt_probe(pair->to_a, 0, &options, &transfer), GDRT_ERROR_UNSUPPORTED, "0x10000000000");
    CHECK(transfer.status == GDRT_ERROR_UNSUPPORTED && transfer.len == 0);
}

static void every_number_has_a_name(struct pair *pair) {
    const char *link = getenv("GDRT_LINKS");
    CHECK(strcmp(gdrt_link_name(gdrt_endpoint_link(pair->to_b)), link ? link : "shm") == 0);
    CHECK(strcmp(gdrt_path_name(GDRT_PATH_CUDA_IPC), "cuda-ipc") == 0 && strcmp(gdrt_path_name(0), "none") == 0);
    CHECK(strcmp(gdrt_method_name(GDRT_METHOD_DEVICE_RING), "device-ring") == 0);
    CHECK(strcmp(gdrt_copier_name(GDRT_COPIER_COPY_ENGINE), "copy-engine") == 0);
    CHECK(strcmp(gdrt_reason_name(9999), "unknown") == 0 && *gdrt_reason_remedy(9999) == 0);
    for (gdrt_status status = 0; status <= GDRT_ERROR_INTERNAL; status++) {
        CHECK(strcmp(gdrt_status_name(status), "unknown") != 0);
    }
    CHECK(gdrt_version() == GDRT_VERSION && strchr(gdrt_version_string(), '.'));
}

void test_arguments(void) {
    RUN(null_is_an_error_that_names_the_argument);
    RUN(an_unusable_buffer_fails_before_anything_is_waited_for);
    RUN(a_short_struct_is_refused_before_anything_moves);
    RUN(a_longer_struct_works_while_its_new_fields_are_zero);
    RUN(an_option_is_never_silently_ignored);
    RUN(every_number_has_a_name);
}
