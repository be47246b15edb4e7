// Settings, logging, worlds, and the ends of contexts and peers.
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

struct log {
    char last[512];
    gdrt_log_level level;
    gdrt_status reentry;
};

static void keep_line(void *user, gdrt_log_level level, const char *line) {
    struct log *log = user;
    pthread_mutex_lock(&log_lock);
    snprintf(log->last, sizeof log->last, "%s", line);
    log->level = level;
    log->reentry = gdrt_set_log_callback(NULL, NULL);
    pthread_mutex_unlock(&log_lock);
}

// It comes first, because a level that the program sets overrides the variable from then on.
static void the_log_follows_the_variable_and_then_the_program(struct pair *pair) {
    gdrt_context *context;
    setenv("GDRT_LOG", "loud\n", 1);
    FAILS(gdrt_context_create(NULL, &context), GDRT_ERROR_CONFIG, "GDRT_LOG is \"loud\\n\"");
    setenv("GDRT_LOG", " Trace ", 1);
    struct log log = {"", 0, 0}, silent = log;
    OK(gdrt_set_log_callback(keep_line, &log));
    gdrt_context_destroy(context_with(NULL));
    OK(gdrt_send(pair->to_b, "abc", 3, 0, NULL, NULL));
    OK(gdrt_set_log_level(GDRT_LOG_ERROR));
    OK(gdrt_set_log_callback(keep_line, &silent));
    CHECK(log.level == GDRT_LOG_TRACE && strstr(log.last, "bytes=3") && strstr(log.last, "path=host"));
    CHECK(log.reentry == GDRT_ERROR_INVALID_ARGUMENT);

    gdrt_context_destroy(context_with(NULL));
    OK(gdrt_send(pair->to_b, "abc", 3, 0, NULL, NULL));
    OK(gdrt_set_log_callback(NULL, NULL));
    CHECK(silent.last[0] == 0);
    INVALID(gdrt_set_log_level(6), "level");
    gdrt_context_destroy(context_with("GDRT_LOG=off"));
    unsetenv("GDRT_LOG");
}

static bool lists(gdrt_context *context, const char *wanted) {
    const char *const *setting;
    OK(gdrt_context_settings(context, &setting));
    while (*setting && strcmp(*setting, wanted) != 0) setting++;
    return *setting != NULL;
}

static void the_config_gives_settings(struct pair *pair) {
    CHECK(lists(pair->a, "GDRT_CLOSE_TIMEOUT=200 ms"));
    const char *settings[] = {"GDRT_PATH=host", NULL};
    gdrt_config config = {sizeof config, settings};
    gdrt_context *context;
    FAILS(gdrt_context_create(&config, &context), GDRT_ERROR_CONFIG, "did you mean GDRT_PATHS");
    settings[0] = "GDRT_PATHS";
    FAILS(gdrt_context_create(&config, &context), GDRT_ERROR_CONFIG, "NAME=value");

    char byte;
    gdrt_endpoint *peer;
    gdrt_request request;
    gdrt_transfer sent = GDRT_INIT(gdrt_transfer);
    context = context_with("GDRT_PATHS=staged");
    OK(gdrt_connect(context, gdrt_listener_address(pair->listener), &peer));
    OK(gdrt_irecv(gdrt_any_source(pair->b), &byte, 1, 0, NULL, &request));
    FAILS(gdrt_send(peer, "x", 1, 0, NULL, &sent), GDRT_ERROR_NO_PATH, "GDRT_PATHS");
    FAILS(gdrt_wait(&request, NULL), GDRT_ERROR_NO_PATH, "GDRT_PATHS");
    CHECK(strcmp(gdrt_reason_name(sent.reason), "forbidden") == 0 && *gdrt_reason_remedy(sent.reason));
    gdrt_context_destroy(context);

    context = context_with("GDRT_SECRET=another");
    CHECK(lists(context, "GDRT_SECRET=(hidden)"));
    FAILS(gdrt_connect(context, gdrt_listener_address(pair->listener), &peer), GDRT_ERROR_AUTHENTICATION, "secret");
    gdrt_context_destroy(context);
}

static int entries(const char *folder) {
    int count = 0;
    DIR *listing = opendir(folder);
    CHECK(listing != NULL);
    while (readdir(listing)) count++;
    closedir(listing);
    return count;
}

static gdrt_request left_request;
static gdrt_message left_message;

static void leave_one_of_everything(struct pair *pair) {
    static char byte;
    gdrt_world *world;
    gdrt_queue *queue;
    gdrt_request queued;
    void *memory;
    OK(gdrt_world_join(pair->b, &world));
    OK(gdrt_queue_create(pair->b, &queue));
    OK(gdrt_alloc(pair->b, GDRT_HOST, LARGE, &memory));
    OK(gdrt_irecv(gdrt_any_source(pair->b), memory, LARGE, 1, NULL, &queued));
    OK(gdrt_queue_add(queue, queued, 0));
    OK(gdrt_irecv(pair->to_b, &byte, 1, 0, NULL, &left_request));
    OK(gdrt_send(pair->to_b, "x", 1, 0, NULL, NULL));
    OK(gdrt_claim(pair->to_a, 0, NULL, &left_message, NULL));
}

static void destroying_a_context_frees_all_that_it_owns(struct pair *unused) {
    (void)unused;
    int descriptors = entries("/proc/self/fd");
    with_pair(leave_one_of_everything);
    FAILS(gdrt_wait(&left_request, NULL), GDRT_ERROR_STALE, "context is gone");
    FAILS(gdrt_message_discard(&left_message), GDRT_ERROR_STALE, "context is gone");
    // A handshake's thread may take a moment to end.
    for (int tries = 0; tries < 1000 && entries("/proc/self/fd") > descriptors; tries++) usleep(10000);
    CHECK(entries("/proc/self/fd") <= descriptors);
}

static void *accept_in_vain(void *listener) {
    gdrt_endpoint *endpoint;
    FAILS(gdrt_accept(listener, &endpoint), GDRT_ERROR_CLOSED, "closed");
    return NULL;
}

static void closing_a_context_releases_its_threads(struct pair *pair) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, accept_in_vain, pair->listener) == 0);
    OK(gdrt_context_close(pair->b));
    CHECK(pthread_join(thread, NULL) == 0);
    gdrt_listener_destroy(pair->listener);
}

static void a_request_outlives_its_endpoint(struct pair *pair) {
    char byte;
    gdrt_request request;
    gdrt_transfer got = GDRT_INIT(gdrt_transfer);
    OK(gdrt_irecv(pair->to_a, &byte, 1, 0, NULL, &request));
    gdrt_endpoint_destroy(pair->to_a);
    FAILS(gdrt_wait(&request, &got), GDRT_ERROR_CLOSED, "closed");
    CHECK(got.peer == NULL);
}

// The child sends one message from a context of its own, and dies. Unlike Rust's, a C program minds SIGPIPE.
static void a_dead_peer_is_an_error(struct pair *pair) {
    int go[2];
    char address[64], byte;
    CHECK(pipe(go) == 0);
    snprintf(address, sizeof address, "%s", gdrt_listener_address(pair->listener));
    pid_t child = fork();
    if (child == 0) {
        FAILS(gdrt_send(pair->to_b, "x", 1, 0, NULL, NULL), GDRT_ERROR_FORKED, "new context");
        gdrt_context_destroy(pair->a);
        gdrt_endpoint *parent;
        gdrt_request request;
        OK(gdrt_connect(context_with(NULL), address, &parent));
        OK(gdrt_isend(parent, "c", 1, 0, NULL, &request));
        OK(gdrt_wait(&request, NULL));
        CHECK(read(go[0], &byte, 1) == 1);
        raise(SIGKILL);
    }
    gdrt_transfer got = GDRT_INIT(gdrt_transfer);
    gdrt_endpoint *accepted;
    OK(gdrt_recv(gdrt_any_source(pair->b), &byte, 1, 0, NULL, &got));
    OK(gdrt_accept(pair->listener, &accepted));
    CHECK(byte == 'c' && got.peer == accepted && write(go[1], "g", 1) == 1 && waitpid(child, NULL, 0) == child);
    while (gdrt_send(accepted, "x", 1, 0, NULL, NULL) == GDRT_OK) usleep(1000);
    FAILS(gdrt_recv(gdrt_any_source(pair->b), &byte, 1, 0, NULL, &got), GDRT_ERROR_PEER_LOST, "lost");
    CHECK(got.peer == accepted);
    OK(gdrt_send(pair->to_b, "x", 1, 0, NULL, NULL));
    close(go[0]);
    close(go[1]);
}

static int gather_alone(void *result, const void *mine, void *all, size_t len) {
    memcpy(all, mine, len);
    return *(int *)result;
}

static void a_world_forms_through_a_callback(struct pair *pair) {
    int result = 7;
    gdrt_world *world;
    gdrt_endpoint *self;
    CHECK(gdrt_world_create(pair->a, 0, 1, gather_alone, &result, &world) && strstr(gdrt_last_error(), "returned 7"));
    INVALID(gdrt_world_create(pair->a, -1, 1, gather_alone, &result, &world), "negative");
    result = 0;
    OK(gdrt_world_create(pair->a, 0, 1, gather_alone, &result, &world));
    CHECK(gdrt_world_size(world) == 1 && gdrt_world_local_rank(world) == 0);
    CHECK(strcmp(gdrt_world_launcher(world), "callback") == 0);
    INVALID(gdrt_world_endpoint(world, 1, &self), "no rank 1");
    OK(gdrt_world_endpoint(world, 0, &self));
    CHECK(gdrt_world_rank_of(world, self) == 0 && gdrt_world_rank_of(world, pair->to_b) == -1);
    OK(gdrt_world_barrier(world));
    gdrt_world_destroy(world);
    OK(gdrt_send(self, "x", 1, 0, NULL, NULL));
}

void test_contexts(void) {
    RUN(the_log_follows_the_variable_and_then_the_program);
    RUN(the_config_gives_settings);
    RUN(destroying_a_context_frees_all_that_it_owns);
    RUN(closing_a_context_releases_its_threads);
    RUN(a_request_outlives_its_endpoint);
#ifndef __SANITIZE_ADDRESS__
    // The sanitizer's allocator is not safe to use after a fork beside other threads.
    RUN(a_dead_peer_is_an_error);
#else
    (void)a_dead_peer_is_an_error;
#endif
    RUN(a_world_forms_through_a_callback);
}
