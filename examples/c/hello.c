// Each rank greets the next: gdrt run -n 2 ./hello
//
// The buffers are in host memory so that it runs anywhere. Device pointers go through the same calls.
#include "must.h"

int main(void) {
    gdrt_context *context;
    gdrt_world *world;
    MUST(gdrt_context_create(NULL, &context));
    MUST(gdrt_world_join(context, &world));
    int rank = gdrt_world_rank(world), size = gdrt_world_size(world);

    gdrt_endpoint *next;
    gdrt_request sending;
    char greeting[32], inbox[32];
    int len = snprintf(greeting, sizeof greeting, "hello from rank %d", rank);
    MUST(gdrt_world_endpoint(world, (rank + 1) % size, &next));
    MUST(gdrt_isend(next, greeting, (size_t)len, 0, NULL, &sending));

    gdrt_transfer got = GDRT_INIT(gdrt_transfer);
    MUST(gdrt_recv(gdrt_any_source(context), inbox, sizeof inbox, 0, NULL, &got));
    MUST(gdrt_wait(&sending, NULL));
    printf("rank %d of %d received \"%.*s\" by %s over %s\n", rank, size, (int)got.len, inbox,
           gdrt_path_name(got.path), gdrt_link_name(got.link));

    MUST(gdrt_world_barrier(world));
    gdrt_context_destroy(context);
    return 0;
}
