// What the tests that call libfabric share: a domain, and endpoints in it.
#ifndef SIDES_H
#define SIDES_H

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

#include "check.h"

#define RUN(test) (printf("%s\n", #test), fflush(stdout), test())
#define OK(call) CHECK((call) == 0)
#define API FI_VERSION(1, 9)

enum { NAME_SIZE = FI_NAME_MAX, LARGE = 1 << 20 };
// The number of an empty message that has to wait for its receive, with the default GDRT_EAGER_CREDIT.
enum { AFTER_THE_CREDIT = 30000 };

struct side {
    struct fid_ep *ep;
    struct fid_cq *sent, *received;
    char name[NAME_SIZE];
    fi_addr_t address;
};

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct side a, b;
static char large[LARGE], inbox[LARGE];
// Only their addresses matter.
static char first, second, endpoint_context;

static inline struct fi_info *hints_for(uint64_t caps) {
    struct fi_info *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("gdrt");
    hints->caps = caps;
    return hints;
}

// `counter`, unless it is NULL, counts the kinds of operation in `counted`.
static inline struct side open_counted_side(uint64_t flags, struct fid_cntr *counter, uint64_t counted) {
    struct side side;
    struct fi_cq_attr attributes = {.format = FI_CQ_FORMAT_TAGGED};
    size_t len = 0;
    OK(fi_endpoint(domain, info, &side.ep, &endpoint_context));
    OK(fi_cq_open(domain, &attributes, &side.sent, NULL));
    OK(fi_cq_open(domain, &attributes, &side.received, NULL));
    CHECK(fi_enable(side.ep) == -FI_ENOAV);
    OK(fi_ep_bind(side.ep, &av->fid, 0));
    OK(fi_ep_bind(side.ep, &side.sent->fid, FI_TRANSMIT | flags));
    CHECK(fi_enable(side.ep) == -FI_ENOCQ && fi_inject(side.ep, NULL, 0, 0) == -FI_EOPBADSTATE);
    OK(fi_ep_bind(side.ep, &side.received->fid, FI_RECV));
    if (counter) OK(fi_ep_bind(side.ep, &counter->fid, counted));
    OK(fi_enable(side.ep));
    CHECK(fi_getname(&side.ep->fid, NULL, &len) == -FI_ETOOSMALL && len == NAME_SIZE);
    OK(fi_getname(&side.ep->fid, side.name, &len));
    CHECK(fi_av_insert(av, side.name, 1, &side.address, 0, NULL) == 1);
    return side;
}

static inline struct side open_side(uint64_t flags) { return open_counted_side(flags, NULL, 0); }

static inline struct side open_side_over(const char *link) {
    OK(setenv("GDRT_LINKS", link, 1));
    struct side side = open_side(0);
    OK(unsetenv("GDRT_LINKS"));
    return side;
}

static inline void close_side(struct side side) {
    CHECK(fi_close(&side.sent->fid) == -FI_EBUSY);
    OK(fi_close(&side.ep->fid));
    OK(fi_close(&side.sent->fid));
    OK(fi_close(&side.received->fid));
    OK(fi_av_remove(av, &side.address, 1, 0));
}

static inline ssize_t wait_for(struct fid_cq *cq, struct fi_cq_tagged_entry *entry) {
    ssize_t outcome;
    while ((outcome = fi_cq_read(cq, entry, 1)) == -FI_EAGAIN) {}
    return outcome;
}

static inline struct fi_cq_tagged_entry next(struct fid_cq *cq, void *context) {
    struct fi_cq_tagged_entry entry;
    CHECK(wait_for(cq, &entry) == 1 && entry.op_context == context);
    return entry;
}

static inline struct fi_cq_err_entry next_error(struct fid_cq *cq, void *context, int number) {
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry error = {0};
    CHECK(wait_for(cq, &entry) == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1);
    CHECK(error.op_context == context && error.err == number);
    return error;
}

static inline int is_empty(struct fid_cq *cq) {
    struct fi_cq_tagged_entry entry;
    return fi_cq_read(cq, &entry, 1) == -FI_EAGAIN;
}

// Sends empty messages, each with its number as its tag, until no more can start. Returns how many have.
static inline size_t fill(struct side from, struct side to) {
    size_t sends = 0;
    ssize_t outcome;
    while ((outcome = fi_tsend(from.ep, NULL, 0, NULL, to.address, sends, &first)) == 0) sends++;
    CHECK(outcome == -FI_EAGAIN);
    return sends;
}

static inline void open_domain(uint32_t api, uint64_t caps) {
    struct fi_info *hints = hints_for(caps);
    struct fi_av_attr table = {.type = FI_AV_TABLE};
    OK(fi_getinfo(api, NULL, NULL, 0, hints, &info));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
    OK(fi_av_open(domain, &table, &av, NULL));
    fi_freeinfo(hints);
}

static inline void close_domain(void) {
    CHECK(fi_close(&domain->fid) == -FI_EBUSY && fi_close(&fabric->fid) == -FI_EBUSY);
    OK(fi_close(&av->fid));
    OK(fi_close(&domain->fid));
    OK(fi_close(&fabric->fid));
    fi_freeinfo(info);
}

#endif
