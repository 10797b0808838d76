# Needs libibverbs-dev and librdmacm-dev.
CFLAGS ?= -O2 -Wall -Wextra
LDLIBS = -lrdmacm -libverbs
OUT ?= .

all: $(OUT)/allreduce $(OUT)/limits

$(OUT)/allreduce: main.c connect.c allreduce.c worker.h
	$(CC) $(CFLAGS) -o $@ $(filter %.c,$^) $(LDLIBS)

$(OUT)/limits: limits.c worker.h
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)

.PHONY: all
