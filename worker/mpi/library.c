#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl*): glibc asks for it. */
#include "library.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char OPEN_MPI_FAMILY[] = "Open MPI", MPICH_FAMILY[] = "MPICH",
                  OTHER_FAMILY[] = "another MPI library";
#if defined(OPEN_MPI) && !defined(MPI_ABI_VERSION)
static const char *const OUR_FAMILY = OPEN_MPI_FAMILY;
#elif defined(MPICH_VERSION) && !defined(MPI_ABI_VERSION)
static const char *const OUR_FAMILY = MPICH_FAMILY;
#else
static const char *const OUR_FAMILY = OTHER_FAMILY;
#endif

/* The handle under which dlsym finds the MPI library. */
static void *scope = RTLD_DEFAULT;
static bool is_ours;

static void *find_in(void *handle, const char *name) {
    void *address = dlsym(handle, name);
    /* The program must not take this failure for one of its own. */
    if (!address)
        dlerror();
    return address;
}

static bool is_in_this_library(const void *address) {
    Dl_info found, own;
    return dladdr(address, &found) && dladdr(&is_ours, &own) && found.dli_fbase == own.dli_fbase;
}

static int write_path(struct dl_phdr_info *object, size_t size, void *list) {
    (void)size;
    return fwrite(object->dlpi_name, strlen(object->dlpi_name) + 1, 1, list) != 1;
}

/* Python loads its modules, and so their MPI library, outside the global scope. This returns the
 * first loaded object through which `name` is found, or NULL. */
static void *find_local_scope(const char *name) {
    char *paths = NULL;
    size_t bytes = 0;
    FILE *list = open_memstream(&paths, &bytes);
    if (!list)
        return NULL;
    /* A dlopen inside the iteration could deadlock with another thread's. */
    dl_iterate_phdr(write_path, list);
    (void)fclose(list);
    void *found = NULL;
    for (size_t at = 0; at < bytes && !found; at += strlen(paths + at) + 1) {
        void *handle = dlopen(paths + at, RTLD_LAZY | RTLD_NOLOAD);
        void *address = handle ? dlsym(handle, name) : NULL;
        if (address && !is_in_this_library(address))
            found = handle;
        else if (handle)
            dlclose(handle);
    }
    dlerror();
    free(paths);
    return found;
}

static const char *find_family(void) {
    if (find_in(scope, "ompi_mpi_comm_world"))
        return OPEN_MPI_FAMILY;
    /* MPICH's mpi.h refers to this function, so all libraries of its ABI have it. */
    return find_in(scope, "MPIR_Dup_fn") ? MPICH_FAMILY : OTHER_FAMILY;
}

/* A library of an unknown ABI cannot be asked, but its launcher can. */
static bool is_first_rank(void) {
    const char *names[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"};
    for (size_t at = 0; at < sizeof names / sizeof *names; at++) {
        const char *rank = getenv(names[at]);
        if (rank)
            return strcmp(rank, "0") == 0;
    }
    return true;
}

static void find_library(void) {
    /* A serial program's stand-in for MPI has no profiling interface, and needs no explanation. */
    if (!find_in(RTLD_DEFAULT, "PMPI_Init") && !(scope = find_local_scope("PMPI_Init")))
        return;
    const char *family = find_family();
    bool is_older = MPI_VERSION >= 4 && !find_in(scope, "PMPI_Allreduce_c");
    is_ours = family == OUR_FAMILY && !is_older;
    if (!is_ours && is_first_rank())
        (void)fprintf(stderr,
                      "swml: all calls stay with the MPI library, as libswml-mpi.so was built for "
                      "%s and this program uses %s: build it again with MPICC set to the "
                      "program's mpicc\n",
                      OUR_FAMILY, family == OUR_FAMILY ? "an older release" : family);
}

bool has_our_abi(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_library);
    return is_ours;
}

void *find_replaced(const char *name) {
    void *address = find_in(RTLD_NEXT, name);
    void *handle = address ? NULL : find_local_scope(name);
    return handle ? find_in(handle, name) : address;
}

void *look_up(void *_Atomic *cache, const char *name) {
    static char absent;
    void *address = *cache;
    if (!address) {
        address = find_in(scope, name);
        *cache = address ? address : &absent;
    }
    return address == &absent ? NULL : address;
}
