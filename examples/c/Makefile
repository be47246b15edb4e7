# Builds the examples against an installed gdr-transport, found by pkg-config. `make mpi_ring` needs an MPI.
CFLAGS ?= -O2 -Wall -Wextra
MPICC ?= mpicc
LIBRARY = $(shell pkg-config --cflags --libs gdrtransport)

all: hello jacobi

hello: hello.c must.h
	$(CC) -std=c99 $(CFLAGS) $< $(LIBRARY) $(LDFLAGS) -o $@

jacobi: jacobi.c must.h driver.h ../kernels/jacobi.ptx
	$(CC) -std=c99 $(CFLAGS) $< $(LIBRARY) -ldl $(LDFLAGS) -o $@

mpi_ring: mpi_ring.c must.h
	$(MPICC) -std=c99 $(CFLAGS) $< $(LIBRARY) $(LDFLAGS) -o $@

clean:
	rm -f hello jacobi mpi_ring

.PHONY: all clean
