# Builds and installs the worker's libraries for C, C++, MPI and NCCL. See docs/reference/c.md.
#
#   make -C worker install PREFIX=DIR [DESTDIR=DIR] [MPICC=PROGRAM] [PROFILE=dev]
PREFIX ?= /usr/local
# Cargo's `release` profile will not do, since a panic would abort the program.
PROFILE = library
CARGO ?= cargo
CARGO_TARGET_DIR ?= ../target
MPICC ?= mpicc
CFLAGS ?= -O2 -Wall -Wextra
CXXFLAGS ?= -O2 -Wall -Wextra

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' ../Cargo.toml)
ABI := $(shell sed -n 's/^.define SWML_ABI_VERSION //p' c/swml.h)
CARGO_OUT = $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
BUILD = $(CARGO_OUT)/c
SWML = libswml.so.$(ABI)
SWITCHML = libswitchml-client.so.$(ABI)
LIBRARIES = $(SWML) $(SWITCHML) libnccl-net-swml.so
# The other libraries find libswml beside themselves.
SHARED = -shared -fPIC -pthread -Ic -Wl,-z,defs -Wl,-rpath,'$$ORIGIN'
ROOT = $(DESTDIR)$(PREFIX)

ifneq ($(shell command -v $(MPICC)),)
LIBRARIES += libswml-mpi.so
else
$(info There is no $(MPICC), so libswml-mpi.so is left out. Install MPI or set MPICC to get it.)
endif
ifeq ($(filter /%,$(PREFIX)),)
$(error PREFIX must be an absolute path, not "$(PREFIX)")
endif

all: $(addprefix $(BUILD)/,$(LIBRARIES))

# With the sources listed, `sudo make install` after `make` does not need root to have Cargo.
# One command builds both packages, so that they share their dependencies whatever features they ask for.
$(BUILD)/$(SWML): ../Cargo.toml ../Cargo.lock \
		$(shell find . ../engine -name '*.rs' -o -name '*.proto' -o -name Cargo.toml)
	$(CARGO) build --locked --package swml-c --package swml-nccl \
		--profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR)
	install -D $(CARGO_OUT)/libswml.so $@

$(BUILD)/libnccl-net-swml.so: $(BUILD)/$(SWML)
	install $(CARGO_OUT)/libnccl_net_swml.so $@

$(BUILD)/$(SWITCHML): $(wildcard cpp/*.cc cpp/switchml/*.h) c/swml.h $(BUILD)/$(SWML)
	$(CXX) -std=c++17 $(CPPFLAGS) $(CXXFLAGS) $(SHARED) -Wl,-soname,$(SWITCHML) $(LDFLAGS) \
		-o $@ $(filter-out %.h,$^)

$(BUILD)/libswml-mpi.so: $(wildcard mpi/*) c/swml.h $(BUILD)/$(SWML) $(BUILD)/mpicc
	$(MPICC) $(CPPFLAGS) $(CFLAGS) $(SHARED) -Wl,--version-script,mpi/exports.map $(LDFLAGS) \
		-Wl,--as-needed -o $@ $(filter %.c,$^) $(BUILD)/$(SWML) -ldl

# This file changes with the MPI library, since a build serves only the ABI that it was made for.
$(BUILD)/mpicc: FORCE
	@mkdir -p $(@D)
	@$(MPICC) -show | cmp -s - $@ || $(MPICC) -show >$@

install: all
	install -d "$(ROOT)/lib/pkgconfig" "$(ROOT)/include/switchml"
	install -m 644 c/swml.h "$(ROOT)/include"
	install -m 644 cpp/switchml/*.h "$(ROOT)/include/switchml"
	install $(addprefix $(BUILD)/,$(LIBRARIES)) "$(ROOT)/lib"
	ln -sf $(SWML) "$(ROOT)/lib/libswml.so"
	ln -sf $(SWITCHML) "$(ROOT)/lib/libswitchml-client.so"
	for template in c/swml.pc.in cpp/switchml.pc.in; do \
		sed 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|' $$template | \
		install -m 644 /dev/stdin "$(ROOT)/lib/pkgconfig/$$(basename $$template .in)" || exit; \
	done

.PHONY: all install FORCE
